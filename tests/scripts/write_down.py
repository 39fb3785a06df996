"""Writes this worker's variables and arguments into the folder that its last argument names."""

import json
import os
import sys

with open(os.path.join(sys.argv[-1], os.environ.get("RANK", "alone")), "w") as file:
    json.dump({**os.environ, "argv": sys.argv[:-1]}, file)
