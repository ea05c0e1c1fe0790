"""``python -m svi_ext`` is the ``svi-ext`` command."""

import sys

from svi_ext._cli import main

if __name__ == "__main__":
    sys.exit(main())
