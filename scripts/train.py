"""The same as `est-cert train`. Run it with --help for the flags."""

import sys

from est_cert.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
