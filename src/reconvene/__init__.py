"""Groups of training processes that form, survive and end cleanly."""

__version__ = "0.1.0"
