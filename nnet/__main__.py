"""`python -m nnet <program>`."""

import sys

from nnet.cli import main

sys.exit(main(sys.argv[1:]))
