"""The config that the tests' apps name: small, and under SGD, so that rounding is not amplified."""

from tests.colours import colour_config


def get_config(method="c2prompt", scenario="overlapping"):
    config = colour_config(method, scenario, train__epochs=2, train__optimizer="sgd", train__learning_rate=0.05)
    config.data.name = "folder"
    return config
