"""Runs the `reconvene` program for `python -m reconvene`."""

import sys

from reconvene.cli.main import main

sys.exit(main())
