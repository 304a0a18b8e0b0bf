"""Three clients have a domain of PACS each, and the fourth domain is only ever tested.

    python launch.py --config=configs/pacs_unseen.py --config.data.path=PACS_FOLDER [--config.train.mixstyle=0.5]
        [--config.aggregator.rule=generalization_adjustment] [--config.scenario.held_out=cartoon]

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "fed_lora") -> ConfigDict:
    config = c2.base_config(method, "domains")
    config.data.update(name="domain_folders", centre_share=1.0)
    config.backbone.update(name="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", image_size=112)
    config.scenario.update(clients=3, groups=3, rounds_per_phase=6, held_out="sketch")
    config.scenario.update(max_train_per_class=8, max_test_per_class=30)
    config.train.update(epochs=1, batch_size=8, learning_rate=0.003, augment="none")
    tuned = {"first_block": 2, "rank": 4, "encoder_learning_rate": 0.01}
    config.method.update({name: value for name, value in tuned.items() if name in config.method})
    return config
