"""``python -m globaltensor`` is the ``globaltensor`` command."""

import sys

from globaltensor._launch.cli import main

if __name__ == "__main__":
    sys.exit(main())
