"""Callbacks for training loops that a framework owns."""
