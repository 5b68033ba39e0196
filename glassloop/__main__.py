import sys

from glassloop.scripts.cli import main

if __name__ == "__main__":
    sys.exit(main())
