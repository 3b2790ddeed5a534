import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnet
from nnet.devices import get_device
from nnet.errors import ConfigError
from nnet.formats.egs import NnetIo
from nnet.formats.sparse import SparseMatrix
from nnet.indexes import frames, time_of
from nnet.objectives.accuracy import accuracy, predictions
from nnet.objectives.base import Supervision
from nnet.objectives.framewise import BUILT_IN
from nnet.optim.max_change import MaxChange
from nnet.overlap import read_ahead
from nnet.training.data.egs import merge_ios
from nnet.training.step.orthonormal import constrain_orthonormal
from nnet.training.step.stepper import Minibatch, StepOptions, Stepper


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@pytest.mark.parametrize(("rows", "cols", "most"), [(9, 11, 1), (9, 11, 3), (9, 11, 12), (1, 11, 1), (9, 1, 1)])
def test_sparse_and_dense_targets_give_the_formula(device, kind, rows, cols, most):
    rng = np.random.default_rng(0)
    counts = [most, *rng.integers(most + 1, size=rows - 1)]  # empty rows and repeated labels too
    sparse = SparseMatrix.from_rows([[(rng.integers(cols), rng.random()) for _ in range(n)] for n in counts], cols)
    y, dense = rng.standard_normal((rows, cols)), sparse.to_dense()
    if kind == "linear":
        wanted = (dense * y).sum(), dense.sum(), dense
    else:
        wanted = -0.5 * ((dense - y) ** 2).sum(), rows, dense - y
    for targets in (sparse, dense):
        dy = device.empty(rows, cols)
        value, weight = BUILT_IN[kind]("output", device.matrix(y), Supervision(frames(0, rows), 1, targets), dy)
        assert (value.item(), weight) == pytest.approx(wanted[:2], rel=1e-5)
        np.testing.assert_allclose(dy.numpy(), wanted[2], atol=1e-6)


def test_accuracy_weighs_frames_and_takes_the_first_of_equals(device):
    predicted = predictions(device.matrix([[1, 3, 3], [0, -1, -2], [-5, -4, -3]])).numpy()
    assert predicted.ravel().tolist() == [1, 0, 2]
    targets = SparseMatrix.from_rows([[(1, 0.5), (2, 0.5)], [(0, 0.25), (2, 2)], []], 3)
    for form in (targets, targets.to_dense()):
        result = accuracy(predicted, form, 3)
        assert (result.correct.tolist(), result.weights.tolist()) == ([0, 1, 0], [0, 1, 2.25])


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize("scale", [1.5, -1])
def test_the_constraint_makes_the_singular_values_equal(device, shape, scale):
    start = np.random.default_rng(0).standard_normal(shape) / 4
    weights = device.matrix(start)
    for _ in range(30):
        constrain_orthonormal(weights, scale)
    values = np.linalg.svd(weights.numpy(), compute_uv=False)
    np.testing.assert_allclose(values, scale if scale > 0 else values.mean(), rtol=1e-4)
    if scale < 0:
        assert np.linalg.norm(values) == pytest.approx(np.linalg.norm(start), rel=0.05)


def test_the_floating_constraint_leaves_zeros(device):
    weights = device.zeros(3, 5)
    constrain_orthonormal(weights, -1)
    assert not weights.numpy().any()


LENGTHS = st.just(0.0) | st.floats(1e-3, 1e3)


@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1), LENGTHS)
def test_max_change_cuts_no_more_than_it_must(changes, overall_limit):
    norms, limits = np.array(changes).T
    limited = MaxChange.of(get_device("reference").matrix(norms**2), limits, overall_limit, 1.0, objective=0.0)
    factors, overall = limited.cuts.numpy()[0], limited.overall_cut.numpy()[0, 0]
    np.testing.assert_allclose(factors * norms, np.minimum(norms, np.where(limits, limits, np.inf)))
    whole = np.linalg.norm(factors * norms)
    assert overall * whole == pytest.approx(min(whole, overall_limit or np.inf))


@given(st.permutations([(n, t, 0) for n in range(3) for t in (-3, 0, 3, 6)]))
def test_an_examples_rows_may_come_in_any_order(indexes):
    indexes = np.array(indexes, np.int32)
    rows, sequences = merge_ios([[NnetIo("input", indexes, indexes + np.array([0.0, 0, eg]))] for eg in range(2)])
    keys, values = rows["input"]
    assert (sequences, time_of(keys).tolist()) == (6, [-3, 0, 3, 6])
    assert values.tolist() == [[n, t, eg] for t in (-3, 0, 3, 6) for eg in range(2) for n in range(3)]


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (np.ones((2, 3)), [0, 4], "sequence 1, frame 0: label 4 is out of the range 0 to 3"),
        (np.ones((2, 5)), [0, 1], "dimension 5 in the data, but 3"),
        ([[[1, 1, 1], [1, np.nan, 1]]], [0], "sequence 0, frame 1: NaN"),
        (np.ones((2, 3)), {"outptu": [0, 1]}, "did you mean 'output'"),
        (np.ones((2, 3)), [0], "one number of sequences"),
    ],
)
def test_data_that_does_not_fit_is_refused(inputs, targets, message):
    network = nnet.Network.from_config("input name=input dim=3\noutput-layer name=output dim=4")
    with pytest.raises(ConfigError, match=message):
        Stepper(network).step(Minibatch.from_arrays(inputs, targets))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw"},
        {"momentum": 0.5, "optimizer": "adam"},
        {"momentum": 1},
        {"max_param_change": np.nan},
        {"batchnorm_stats_scale": 2},
        {"backstitch_training_interval": 0},
        {"backstitch_training_scale": 0.3, "momentum": 0.5},
        {"nesterov": True},
    ],
)
def test_bad_options_are_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).split("_")[0]):
        StepOptions(**settings)


def test_reading_ahead_keeps_the_order_and_the_error():
    def items():
        yield from range(10)
        raise ConfigError("late")

    seen = []
    with pytest.raises(ConfigError, match="late"):
        seen.extend(read_ahead(items()))
    assert seen == list(range(10))


def test_an_abandoned_reader_stops_and_closes_its_source():
    made, closed = [], threading.Event()

    def items():
        try:
            while True:
                made.append(len(made))
                yield made[-1]
        finally:
            closed.set()

    reader = read_ahead(items(), depth=2)
    assert next(reader) == 0
    reader.close()
    assert closed.wait(60) and len(made) <= 3
