"""On PYTHONPATH, this gives every Python process `cheap_imports`."""

import cheap_imports  # noqa: F401
