"""`python -m megatron_plugin.cli`, the same as `fast-ckpt`."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
