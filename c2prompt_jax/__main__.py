import sys

from c2prompt_jax.cli import main

sys.exit(main())
