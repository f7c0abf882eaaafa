"""The same as `paddle-fused-vit export`."""

import sys

from paddle_fused_vit.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
