"""Commits in host memory: the files that hold them, writing and mirroring them, and loading them again."""
