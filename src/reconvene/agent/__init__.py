"""One node: its workers, incubator, store, logs and signals."""
