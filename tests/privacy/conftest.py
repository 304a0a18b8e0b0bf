import numpy as np
import pytest

from c2prompt_jax.federation.privacy.mechanisms import WithPrivacy


@pytest.fixture(autouse=True)
def accountant():
    return pytest.importorskip("dp_accounting")


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(WithPrivacy, "_noise", lambda self, like: np.zeros(np.shape(like)))
