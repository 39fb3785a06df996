"""`--run-path`: run a file with runpy, and record an exception as torch's `@record` does.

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
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    faulthandler.enable()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        record(f"{type(error).__name__}: {error}", traceback.format_exc())
        raise


def record(summary: str, trace: str) -> None:
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": trace, "timestamp": str(int(time.time()))}
        with open(path, "w") as file:
            json.dump({"message": {"message": summary, "extraInfo": extra}}, file)


if __name__ == "__main__":
    main()
