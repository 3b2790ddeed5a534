"""A user's objective, and outputs other than `output`."""

import csv
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import toy_training as toy

import nnet
from nnet.formats.sparse import SparseMatrix
from nnet.objectives.base import ObjectiveResult, Supervision, Term
from nnet.objectives.framewise import Framewise, Quadratic
from nnet.objectives.function import FunctionCriterion

PLAIN = "input name=input dim=3\nrelu-layer name=hidden input=Append(-1,0,1) dim=12 self-repair-scale=0\n"
ONE = PLAIN + "output-layer name=output dim=2\n"
TWO = ONE + "output-layer name=Side_1 input=Offset(hidden,2) dim=3 objective-type=quadratic include-log-softmax=false\n"
SOFTMAX_FILE = """
import numpy as np

def likelihood(y, labels):
    wanted = np.eye(y.shape[1])[labels]
    return (wanted * y).sum(), wanted
"""


def likelihood(y, labels):
    assert labels.dtype.kind == "i" and labels.shape == (len(y),)
    wanted = np.eye(y.shape[1])[labels]
    return (wanted * y).sum(), wanted


def squares(y, target):
    return -0.5 * ((target - y) ** 2).sum(), target - y


def trained(config, *data, device="cpu", **options):
    network = nnet.Network.from_config(config, device, rng=0)
    return network, nnet.train(network, *data, **toy.QUICK | options)


def assert_same_weights(first, second):
    for name, component in first.updatable().items():
        assert_allclose(component.vectorize(), second.components[name].vectorize(), atol=1e-4)


def test_a_function_of_labels_trains_as_the_built_in_objective_and_sees_no_padding(device):
    feats, labels = toy.data()
    ours, history = trained(ONE, feats, labels, objective=likelihood, valid_feats=feats, device=device)
    built_in, wanted = trained(ONE, feats, labels, valid_feats=feats, device=device)
    assert_same_weights(ours, built_in)
    assert history[-1].columns() == pytest.approx(wanted[-1].columns(), rel=1e-4)
    assert history[-1].frames == sum(map(len, labels.values()))


def test_a_function_of_rows_trains_as_the_quadratic_objective():
    feats = toy.data()[0]
    ours, built_in = (trained(TWO, feats, feats, outputs="Side_1", objective=each)[0] for each in (squares, None))
    assert_same_weights(ours, built_in)
    assert built_in.weights()["Side_1.affine"]["linear_params"].any()
    assert not built_in.weights()["output.affine"]["linear_params"].any()


@pytest.mark.parametrize("make", [lambda x: np.full(len(x), 1000), lambda x: x], ids=["labels", "rows"])
def test_a_functions_targets_need_not_fit_the_output(make):
    feats, seen = list(toy.data()[0].values()), []

    def objective(y, target):
        seen.append(target)
        return 0.0, np.zeros_like(y)

    targets = [make(x) for x in feats]
    history = trained(ONE, feats, targets, objective=objective, num_epochs=1, valid_feats=feats)[1]
    assert_allclose(np.sort(np.concatenate(seen), axis=0)[::2], np.sort(np.concatenate(targets), axis=0))
    assert history[0].valid_accuracy is None


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda y, t: y.sum(), r"a pair \(value, derivative\)"),
        (lambda y, t: (y.sum(axis=1), y), "one number"),
        (lambda y, t: (0, y.T), r"derivative of y's shape, \(\d+, 2\), not float32 of shape \(2, "),
        (lambda y, t: (0, None), "derivative of y's shape"),
        (lambda y, t: (np.nan, y), r"<lambda>\(y, target\) returned NaN or infinity in its value"),
        (lambda y, t: (0, y * np.inf), "NaN or infinity in its derivative"),
        ("softmax", "expected 'linear', 'quadratic' or a function"),
    ],
)
def test_a_wrong_function_is_named(function, complaint):
    with pytest.raises(nnet.NnetError, match=complaint):
        trained(ONE, *toy.data(), objective=function)


def test_weights_multiply_the_gradients_of_their_outputs():
    """One step of plain SGD is linear in the weights. The weights of the outputs start random, so that all move."""
    config = TWO.replace("dim=2", "dim=2 param-stddev=1").replace("dim=3 obj", "dim=3 param-stddev=1 obj")
    feats = np.random.default_rng(0).standard_normal((4, 10, 3))
    targets = {"output": (feats[..., 0] > 0).astype(int), "Side_1": feats}
    start = nnet.Network.from_config(config, rng=0).components["hidden.affine"].vectorize()

    def change(weights):
        mine = {name: targets[name] for name in weights}
        network, history = trained(config, feats, mine, outputs=weights, optimizer="sgd", num_epochs=1)
        return network.components["hidden.affine"].vectorize() - start, history[0]

    (first, alone), (second, side) = change({"output": 1}), change({"Side_1": 1})
    both, metrics = change({"output": 2, "Side_1": 0.25})
    assert first.any() and second.any()
    assert_allclose(both, 2 * first + 0.25 * second, atol=1e-5)
    assert metrics.objective == pytest.approx(2 * alone.objective + 0.25 * side.objective)
    assert metrics.terms == pytest.approx({"output": alone.objective, "Side_1": side.objective})


def test_an_output_that_pools_trains_beside_one_that_does_not():
    config = ONE + "stats-layer name=stats input=hidden config=mean(0:1:1:100)\noutput-layer name=speaker dim=2"
    feats, labels = toy.data(40)
    speakers = {key: number % 2 for number, key in enumerate(feats)}
    feats = {key: x + np.array([0, 4 * speakers[key] - 2, 0]) for key, x in feats.items()}
    last = trained(config, feats, {"output": labels, "speaker": speakers}, valid_feats=feats)[1][-1]
    assert last.terms["valid output accuracy"] > 0.85 and last.terms["valid speaker accuracy"] > 0.9


def test_a_conf_names_outputs_their_targets_and_an_imported_objective(cli, tmp_path):
    conf = toy.write(tmp_path)
    (tmp_path / "mine.py").write_text(SOFTMAX_FILE)
    options = "".join(f"--{key.replace('_', '-')}={value}\n" for key, value in toy.QUICK.items())
    options += "--feats=feats.ark\n--targets=labels.ark\n--targets.Side_1=feats.ark\n--outputs=output,Side_1:0.5\n"
    conf.write_text(f"--import=mine.py\n--objective.output=likelihood\n{options}{TWO}")
    cli("train", conf, f"--out={tmp_path}")
    feats, labels = toy.data()
    wanted = trained(TWO, feats, {"output": labels, "Side_1": feats}, outputs={"output": 1, "Side_1": 0.5})[0]
    assert_same_weights(nnet.read(tmp_path / "final.raw"), wanted)
    assert csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()).fieldnames[-2:] == ["output", "Side_1"]
    for flag, complaint in [
        ("--objective.output=liklihood", "did you mean 'likelihood'"),
        ("--targets.side=x.ark", "no output 'side'"),
        ("--outputs=output,Side1", "did you mean 'Side_1'"),
        ("--outputs=output", "'Side_1', which is not among the outputs"),
        ("--outputs=output:-1,Side_1", "must be at least 0"),
    ]:
        assert complaint in cli("train", conf, flag, f"--out={tmp_path}", status=1).err


LINE = "input name=input dim=1\noutput-layer name=output dim=1 include-log-softmax=false objective-type=quadratic"
X = np.random.default_rng(0).standard_normal((8, 4, 1))


class Altered:
    """The quadratic objective, with a change to its verdict."""

    def __init__(self, change):
        self.change, self.inner = change, Framewise({"output": Quadratic()})
        self.frames = self.inner.frames

    def __call__(self, outputs, supervision, differentiate=True):
        return self.change(*self.inner(outputs, supervision, differentiate))


def test_a_whole_objective_trains_from_arrays():
    assert_same_weights(trained(LINE, X, 2 * X, objective=Altered(ObjectiveResult))[0], trained(LINE, X, 2 * X)[0])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            lambda terms, dys: ObjectiveResult(terms, {"outptu": dys["output"]}),
            "'outptu', which is none of its outputs",
        ),
        (lambda terms, dys: ObjectiveResult(terms, {"output": dys["output"].numpy()}), "must be like <16 x 1 matrix"),
        (
            lambda terms, dys: ObjectiveResult({"rows": Term(dys["output"], 1)}, dys),
            "'rows' must be a Term whose value",
        ),
        (lambda terms, dys: ObjectiveResult({}, dys), "no terms"),
    ],
)
def test_a_verdict_that_does_not_fit_is_refused(change, complaint):
    with pytest.raises(nnet.ConfigError, match=complaint):
        trained(LINE, X, 2 * X, objective=Altered(change))


def test_a_criterion_that_writes_no_derivative_trains_nothing():
    class Silent(Quadratic):
        def __call__(self, output, y, supervision, dy):
            return super().__call__(output, y, supervision, None)

    assert_same_weights(trained(LINE, X, 2 * X, objective=Silent())[0], nnet.Network.from_config(LINE, rng=0))


def test_one_column_has_no_accuracy():
    assert trained(LINE, X, 2 * X, valid_feats=X)[1][-1].valid_accuracy is None


def test_a_function_gets_its_targets_in_one_form():
    y, shapes = nnet.get_device("cpu").zeros(1, 2), []

    def judge(criterion, weight):
        targets = SparseMatrix(np.array([0, 1]), np.array([1]), np.array([weight], np.float32), 2)
        criterion("output", y, Supervision(np.zeros(1, int), 1, targets), None)

    def function(y, targets):
        shapes.append(targets.shape)
        return 0, y

    of_rows, of_labels = FunctionCriterion(function), FunctionCriterion(function)
    for criterion, weight in [(of_rows, 0.5), (of_rows, 1), (of_labels, 1)]:
        judge(criterion, weight)
    assert shapes == [(1, 2), (1, 2), (1,)]
    with pytest.raises(nnet.ConfigError, match="plain labels so far"):
        judge(of_labels, 0.5)


def scaled_squares(y, target, scale):
    return squares(y, scale * target)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"objective": partial(scaled_squares, scale=3)}, "objective"),
        ({"valid_targets": 3 * X}, "validation data"),
        ({"ivectors": -X[:, 0]}, "ivectors"),
    ],
)
def test_a_run_resumes_only_with_what_it_began_with(change, named, tmp_path):
    config = "input name=ivector dim=1\n" + LINE + " input=Append(input, ReplaceIndex(ivector, t, 0))"
    options = {"ivectors": X[:, 0], "valid_feats": X, "keep_best": True, "out": tmp_path, "checkpoint_interval": 0}
    options["objective"] = partial(scaled_squares, scale=2)
    with pytest.raises(ZeroDivisionError):
        trained(config, X, X, **options, callback=lambda metrics: 1 / (2 - metrics.epoch) > 1)
    with pytest.raises(nnet.ConfigError, match=f"differs in: {named};"):
        trained(config, X, X, **options | change)
    assert trained(config, X, X, **options)[1][-1].epoch == 4


def test_a_default_objective_with_no_maximum_is_refused():
    config = "input name=input dim=2\noutput-layer name=output dim=3 include-log-softmax=false"
    feats, labels, scores = [np.ones((4, 2))], [np.arange(4) % 3], nnet.Network.from_config(config, rng=0)
    for targets in (labels, [np.eye(3)[labels[0]]]):
        with pytest.raises(nnet.ConfigError, match=r"'output' does not end in a log-softmax.*--objective=linear"):
            nnet.train(scores, feats, targets, num_epochs=1)
    assert not scores.compute(feats[0]).any()
    nnet.train(scores, feats, labels, num_epochs=1, objective="linear")
    assert scores.compute(feats[0]).any()
