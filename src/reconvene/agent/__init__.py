"""One node: its workers, fork server, store, logs and signals."""
