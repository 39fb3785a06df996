"""Connections between agents: addresses, dialling, the handshake and the channel."""
