"""CCVR's replay of old classes from their Gaussians."""

import numpy as np
import pytest

from tests.probes import engine_of
from tests.toys import play


@pytest.mark.parametrize("fields", [{}, {"method__all_classes": True}])
def test_old_classes_rows_are_refitted_only_under_all_classes(fields):
    engine = engine_of("ccvr", method__tunes="head", train__epochs=1, **fields)
    before, after = (np.asarray(play(engine, rounds).method["model"]["head"]["weight"][:3]) for rounds in (2, 4))
    assert (np.abs(after - before).max(1) > 1e-5).tolist() == [bool(fields)] * 3
