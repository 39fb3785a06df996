"""Runs membership on real sockets and a real clock, with the directory or etcd. Start at `session`."""
