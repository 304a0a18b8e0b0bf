"""Three clients have a domain of PACS and a backbone each. Sketches without labels are the public images of fedmd.

    python launch.py --config=configs/pacs_backbones.py[:fedmd] --config.data.path=PACS_FOLDER

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "fedproto_heterogeneous") -> ConfigDict:
    config = c2.get_config("pacs_unlabelled", method)
    tiny, small = (f"timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k" for size in ("tiny", "small"))
    config.backbone.update(name="facebook/dinov2-small", by_client=("facebook/dinov2-small", tiny, small))
    config.scenario.update(rounds_per_phase=4, max_train_per_class=6, max_test_per_class=10)
    tuned = {"first_block": 10, "publishes_unlabelled": True, "public_images": 40}
    config.method.update({name: value for name, value in tuned.items() if name in config.method})
    return config
