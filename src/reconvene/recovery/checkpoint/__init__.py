"""Durable checkpoints. docs/architecture.md says how a save works, and why a folder has one writer."""
