"""Messages between reconvene's own processes on one machine."""
