"""Durable checkpoints. docs/architecture.md lists these modules, and says why a folder has one writer."""
