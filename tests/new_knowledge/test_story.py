"""The example that takes one federation through every kind of change, on colours."""

import runpy

import pytest
from PIL import Image

from tests.colours import DOMAINS, colours
from tests.toys import ROOT


@pytest.mark.slow
def test_the_federation_flags_learns_adapts_and_moves(tmp_path):
    data, example = colours(), runpy.run_path(str(ROOT / "examples/new_knowledge.py"))
    for row, (image, label, domain) in enumerate(zip(data.images, data.labels, data.domains, strict=True)):
        (folder := tmp_path / "images" / domain / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png")
    config = example["starting_config"](tmp_path / "images")
    config.backbone.update(name="random:tiny", image_size=8)
    config.evaluation.known_share = 1.0
    scores, flagged = zip(*example["tell_story"](config, tmp_path, DOMAINS, ("4", "5"), "random:small"), strict=True)
    assert [list(stage) for stage in scores] == [list(DOMAINS[:count]) for count in (1, 2, 4, 4)]
    assert min(accuracy for stage in scores for accuracy in stage.values()) > 90
    assert flagged[0] == 100 > flagged[2]
