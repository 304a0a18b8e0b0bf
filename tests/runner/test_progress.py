"""The progress bar within a round."""

from c2prompt_jax.runner.display import within_round


def test_work_around_the_training_shows_its_own_share_and_never_moves_the_bar_back():
    shown = []
    on_progress = within_round(lambda *report: shown.append(report), 3, "Round 3", 0.5)
    for purpose, share in ("compensation", 0.4), ("training", 0.5), ("training", 1), ("drift", 0), ("training", 0):
        on_progress(purpose, share)
    assert shown == [
        (3, "Round 3: compensation 40%"),
        (3.25, "Round 3: training"),
        (3.5, "Round 3: training"),
        (3.5, "Round 3: drift 0%"),
        (3.5, "Round 3: training"),
    ]
