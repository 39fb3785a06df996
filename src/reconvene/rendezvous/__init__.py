"""Membership on real sockets and a real clock."""
