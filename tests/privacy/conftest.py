from functools import partial

import numpy as np
import pytest

from c2prompt_jax.federation.privacy.mechanisms import WithPrivacy


@pytest.fixture(autouse=True)
def accountant():
    return pytest.importorskip("dp_accounting")


@pytest.fixture
def seeded_noise(monkeypatch):
    monkeypatch.setattr("c2prompt_jax.runner.engine.WithPrivacy", partial(WithPrivacy, random=np.random.default_rng(0)))


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(WithPrivacy, "_noise", lambda self, like: np.zeros(np.shape(like)))
