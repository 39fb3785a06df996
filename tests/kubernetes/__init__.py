"""Real pods on a real one-node cluster. `make test-kubernetes` runs these, and `make test` does not."""
