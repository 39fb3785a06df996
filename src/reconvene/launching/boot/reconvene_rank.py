"""The script of every rank. It has this folder to itself, since Python puts that first on the path."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.normpath(os.path.join(__file__, *[os.pardir] * 4)))
    from reconvene.launching import rank

    rank.main()
