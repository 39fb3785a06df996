"""What runs inside a worker without torch: its client of the agent, its heartbeat and its signals."""
