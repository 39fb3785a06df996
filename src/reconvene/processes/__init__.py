"""What runs in the agent's descendants: the keeper, the incubator and the store."""
