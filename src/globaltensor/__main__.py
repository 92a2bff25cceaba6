"""``python -m globaltensor`` is the ``globaltensor`` command."""

import sys

from globaltensor._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
