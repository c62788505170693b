import sys

from gpulock.cli import main

sys.exit(main())
