"""The private parts of torch that reconvene relies on, by topic."""
