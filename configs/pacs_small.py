"""Four clients in two groups meet three of PACS's domains over two phases. Sketches are only ever tested.

    python launch.py --config=configs/pacs_small.py[:METHOD] --config.data.path=PACS_FOLDER

Any <domain>/<class>/<image> folder works: name its held-out domain, or None, as scenario.held_out.
For DomainNet, set data.name=domainnet. docs/results.md gives the measured accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method, "domains")
    config.data.update(name="domain_folders", test_share=0.4, centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=112)
    config.scenario.update(clients=4, groups=2, held_out="sketch", max_train_per_class=8, max_test_per_class=20)
    config.train.update(epochs=2, batch_size=14, learning_rate=0.005, augment="none")
    # The published 24 or 25 tokens would drown so few patches. Prefixes do no such harm.
    if method in ("powder", "c2prompt", "c2prompt_released", "fed_l2p"):
        config.method.prompt_length = 1 if method == "fed_l2p" else 2
    return config
