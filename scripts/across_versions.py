"""`write FOLDER` makes a run and its export. `open FOLDER`, under other versions of JAX, loads both and resumes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import c2prompt_jax as c2

action, folder = sys.argv[1], Path(sys.argv[2])
images = np.random.RandomState(0).randint(0, 256, (4, 12, 12, 3)).astype(np.uint8)
config = c2.get_config("quickstart")
config.backbone.update(name="random:tiny", image_size=12)
config.method.update(blocks=(7,), lcdc_epochs=1)
config.aggregator.rule, config.runtime.quiet = "fedadam", True

if action == "write":
    c2.run(config, folder)
    np.save(folder / "logits.npy", c2.load(c2.export(folder, folder / "export")).logits(images, 0))
else:
    for model in (folder, folder / "export"):
        np.testing.assert_allclose(c2.load(model).logits(images, 0), np.load(folder / "logits.npy"), atol=1e-4)
    stored = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    shutil.rmtree(folder / "checkpoints/round-0006")
    resumed = c2.run(config, folder).report
    assert (resumed["rounds"][:5], resumed["notes"]) == (stored["rounds"][:5], stored["notes"])
    np.testing.assert_allclose(resumed["rounds"][5]["loss"], stored["rounds"][5]["loss"], rtol=1e-2)
    written, read = (report["provenance"]["versions"]["jax"] for report in (stored, resumed))
    print(f"A run of JAX {written} opens and resumes under JAX {read}.")
