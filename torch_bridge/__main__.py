"""`python -m torch_bridge`."""

import sys

from torch_bridge._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
