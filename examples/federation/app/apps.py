from pathlib import Path

import c2prompt_jax as c2

server, client = c2.flower_apps(Path(__file__).parent)
