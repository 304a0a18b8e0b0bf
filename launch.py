"""python launch.py --config=configs/quickstart.py[:METHOD] [--workdir=DIR] [--config.train.epochs=2 ...]"""

import sys

from c2prompt_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
