"""Carries out `--run-path`: runs a file with runpy, and records an exception as torch's `@record` does.

This file is run by path, so it imports nothing of ours.
"""

import faulthandler
import json
import os
import runpy
import sys
import time
import traceback


def main() -> None:
    """Runs the file that the first argument names as `__main__`."""
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    faulthandler.enable()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        record(f"{type(error).__name__}: {error}", traceback.format_exc())
        raise


def record(summary: str, trace: str) -> None:
    """Writes an exception to this worker's error file, in torchelastic's format."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": trace, "timestamp": str(int(time.time()))}
        with open(path, "w") as file:
            json.dump({"message": {"message": summary, "extraInfo": extra}}, file)


if __name__ == "__main__":
    main()
