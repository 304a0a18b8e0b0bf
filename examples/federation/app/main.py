from pathlib import Path

import c2prompt_jax as c2

apps = c2.flower_apps(Path(__file__).parent)
