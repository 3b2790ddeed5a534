import pytest

from nnet.training.run.metrics import Metrics
from nnet.training.run.state import RunState


@pytest.mark.parametrize(
    ("objectives", "strict", "tolerant"),
    [([-9, -2, -3, -2.1, -2.5], 1, 3), ([-9, -2, -2], 1, 2), ([-2, -2.1, -2], 0, 0), ([-2, -1.9, -2.05], 1, 1)],
)
def test_a_later_epoch_wins_within_the_tolerance_if_it_beats_the_start(objectives, strict, tolerant):
    history = [Metrics(epoch, 0, 0, 0, 0, value) for epoch, value in enumerate(objectives[1:], 1)]
    state = RunState(history, baseline=objectives[0])
    assert (state.best_epoch(), state.best_epoch(0.1)) == (strict, tolerant)
