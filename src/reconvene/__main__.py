import sys

from reconvene.cli.main import main

sys.exit(main())
