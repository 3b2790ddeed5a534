"""What a user's component can do, whether it is a function alone or was written for the first release."""

import copy
import io
import pickle
import runpy
from unittest.mock import patch

import numpy as np
import pytest
from conftest import ROOT
from export.test_onnx import assert_exports
from export.test_streaming import assert_streams
from numpy.testing import assert_allclose, assert_array_equal

import nnet
from nnet.components import (
    INTS,
    VECTOR,
    AffineComponent,
    Component,
    Property,
    UpdatableComponent,
    field,
    parameter,
)
from nnet.components.contract import base
from nnet.components.contract.protocols import is_exact_on_request
from nnet.devices import column_sum, kernel
from nnet.testing import check_component

with patch.dict(base._types):  # so that other tests do not see them
    from support import own_components, released_components

    RECIPES = {name: runpy.run_path(ROOT / f"egs/custom_component/{name}.py") for name in ("swish", "smooth")}
    OWN = {name: kind for name, kind in base._types.items() if not kind.__module__.startswith("nnet.")}
    BUILT_IN = {name: kind for name, kind in base._types.items() if name not in OWN}
base._types.update(BUILT_IN)

ACROSS_TIME = ["SmoothComponent", "Product", "Trend", "Delta"]
RELEASED = [name for name, kind in OWN.items() if kind.__module__ == released_components.__name__]
IMPORTABLE = [name for name in OWN if not name.endswith("Component")]
X = np.random.default_rng(0).standard_normal((17, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    nnet.components.component_types()
    monkeypatch.setattr(base, "_types", base._types | OWN)


def network_with(name, recurrent=False):
    dims = "input-dim=4 output-dim=4" if issubclass(OWN[name], AffineComponent) else "dim=4"
    width = Component.from_config(f"type={name} {dims}").output_dim
    source = "Append(input, IfDefined(Offset(own, -3)))" if recurrent else "input"
    first_dim = 4 + width if recurrent else 4
    config = f"""
        input-node name=input dim=4
        component name=first type=AffineComponent input-dim={first_dim} output-dim=4 param-stddev=0.3
        component-node name=first component=first input={source}
        component name=own type={name} {dims}
        component-node name=own component=own input=first
        component name=last type=AffineComponent input-dim={width} output-dim=2
        component-node name=last component=last input=own
        output-node name=output input=last objective=quadratic
    """
    return nnet.Network.from_config(config, rng=0)


def assert_gradients_are_exact(network, **options):
    """Along one random direction in all the weights and the input, in float64."""
    network, rng, step = network.copy("reference"), np.random.default_rng(1), 1e-6
    y, backward = network.forward(X, **options)
    dy = rng.standard_normal(y.shape)
    gradients, start = backward(dy), network.weights()
    moves = {
        name: {k: rng.standard_normal(g.shape) for k, g in each.items()} for name, each in gradients.weights.items()
    }

    def objective(size):
        network.set_weights({n: {k: start[n][k] + size * m for k, m in each.items()} for n, each in moves.items()})
        return (network.forward(X, **options)[0] * dy).sum()

    claimed = sum((gradients.weights[n][k] * m).sum() for n, each in moves.items() for k, m in each.items())
    assert (objective(step) - objective(-step)) / (2 * step) == pytest.approx(claimed, rel=1e-5)


@pytest.mark.parametrize("name", [name for name in OWN if name not in RELEASED])
def test_it_passes_the_driver(name, device):
    assert check_component(OWN[name], device, seed=2) == []


@pytest.mark.parametrize("name", RELEASED)
def test_one_for_the_first_release_still_passes_the_driver(name):
    assert check_component(OWN[name], seed=2) == []


@pytest.mark.parametrize("name", OWN)
def test_it_trains_and_is_saved(name, tmp_path):
    network = network_with(name)
    before = network.weights()
    history = nnet.train(network, {"a": X}, {"a": np.tanh(X[:, :2])}, num_epochs=6, learning_rate=0.005)
    assert history[-1].objective > history[0].objective
    for field_name in network.components["own"].parameters():
        assert (network.weights()["own"][field_name] != before["own"][field_name]).any()
    network.write(tmp_path / "a.raw")
    twins = [nnet.read(tmp_path / "a.raw"), copy.deepcopy(network)]
    if name in IMPORTABLE:
        twins.append(pickle.loads(pickle.dumps(network)))
    for twin in twins:
        assert type(twin.components["own"]) is OWN[name]
        assert_array_equal(twin.compute(X), network.compute(X))


@pytest.mark.parametrize("name", [name for name in OWN if name != "OldPairSum"])
def test_it_exports(name, tmp_path):
    assert_exports(network_with(name), tmp_path / "a.onnx")


@pytest.mark.parametrize("subsampling", [1, 3])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("name", ACROSS_TIME)
def test_across_time_in_any_network(name, recurrent, subsampling, tmp_path):
    network = network_with(name, recurrent)
    assert_gradients_are_exact(network, frame_subsampling_factor=subsampling)
    assert_exports(network, tmp_path / "a.onnx", frame_subsampling_factor=subsampling)
    assert_streams(network, tmp_path / "b.onnx", subsampling)


@pytest.mark.parametrize("name", ["SwishComponent", "LayerNorm", "Score", "SharedSlope", "ShiftedGate", "OldPairSum"])
def test_in_a_recurrence(name):
    assert_gradients_are_exact(network_with(name, recurrent=True))


def test_the_recipes_compute_their_formulas():
    assert_allclose(OWN["SwishComponent"](dim=4)(X), X / (1 + np.exp(-X)), atol=1e-6)
    assert_allclose(OWN["SmoothComponent"](dim=4, stride=2)(X), X[2:-2] / 2 + (X[:-4] + X[4:]) / 4, atol=1e-6)


def test_a_result_that_is_the_same_along_a_row_is_one_column():
    assert_allclose(own_components.LogSumExp(dim=4)(X), np.log(np.exp(X).sum(axis=1, keepdims=True)), atol=1e-6)


@pytest.mark.parametrize("binary", [True, False])
def test_the_recipes_swish_opens_what_the_released_one_saved(binary):
    old = released_components.OldSwish(dim=4, max_change=0.75, rng=0)
    saved = old.to_bytes(binary).replace(b"OldSwish", b"SwishComponent")
    new = Component.from_bytes(saved)
    assert new.to_bytes(binary) == saved
    assert_allclose(new(X), old(X), atol=1e-6)


def test_the_flags_follow_from_what_the_derivative_reads():
    needs = Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_NEEDS_OUTPUT
    assert OWN["SwishComponent"](dim=2).properties & needs == Property.BACKPROP_NEEDS_INPUT
    assert own_components.Margin(dim=2).properties & needs == Property.BACKPROP_NEEDS_OUTPUT


def test_a_backprop_of_ones_own_is_kept_and_is_not_taken_for_exact():
    damped, plain = released_components.OldDampedSigmoid(dim=4), nnet.components.SigmoidComponent(dim=4)
    assert_allclose(damped.forward(X)[1](X), plain.forward(X)[1](X) / 2, atol=1e-6)
    assert not is_exact_on_request(damped)


@pytest.mark.parametrize("binary", [True, False])
def test_components_follow_one_another_in_a_file_object(binary, tmp_path):
    components, file = [AffineComponent(input_dim=4, output_dim=2), own_components.Trend(dim=4)], io.BytesIO()
    for component in components:
        component.write(file, binary)
    file.seek(0)
    assert [Component.read(file).to_bytes(False) for _ in components] == [each.to_bytes(False) for each in components]
    components[0].write(tmp_path / "affine")
    assert Component.read(tmp_path / "affine").to_bytes() == components[0].to_bytes()


def set_matrix(self, options):
    self.w = options.normal((3, 3))


SLOPE = {"slope": parameter("Slope", VECTOR, initial=1.0)}
MISTAKES = {
    "needs the decorator @kernel": {"function": lambda x: x},
    "needs a @kernel `function`, or else": {"funtion": kernel(lambda x: x)},
    "no `self`": {"function": kernel(lambda self, x: x)},
    "takes 'slop', which is not a field; did you mean 'slope'": SLOPE | {"function": kernel(lambda x, slop: x * slop)},
    "does not take the parameter 'slope'": SLOPE | {"function": kernel(lambda x: x)},
    "takes 'w', which is 3 x 3": {
        "w": parameter("W"),
        "initialize": set_matrix,
        "function": kernel(lambda x, w: x * w),
    },
    "set 'w' in `initialize`": {"w": parameter("W", VECTOR), "function": kernel(lambda x, w: x * w)},
    "must be a number, a bool or a VECTOR": {"n": field("N", INTS, [1]), "function": kernel(lambda x, n: x)},
    "by the operations of nnet.devices": {"function": kernel(lambda x: np.exp(x))},
    "'scale' is a method": {"scale": parameter("S", VECTOR, initial=1.0), "function": kernel(lambda x, scale: x)},
    "use where": {"function": kernel(lambda x: x if x > 0 else 0)},
    "must give one value": {"function": kernel(lambda x: (x, x))},
    "a sum over rows": {"function": kernel(lambda x: column_sum(x))},
    "gives 3 columns, not 2": {"output_dim": 2, "function": kernel(lambda x: x)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_when_the_component_is_made(message):
    with pytest.raises(nnet.ConfigError, match=f"^Mistaken: .*{message}"):
        type("Mistaken", (UpdatableComponent,), dict(MISTAKES[message]))(dim=3)


def test_mistakes_in_the_choice_of_a_parent():
    with pytest.raises(nnet.ConfigError, match="it must be an UpdatableComponent"):
        type("Mistaken", (Component,), SLOPE | {"function": kernel(lambda x, slope: x * slope)})(dim=3)
    with pytest.raises(nnet.ConfigError, match="would ignore its `function`"):
        type("Mistaken", (AffineComponent,), {"function": kernel(lambda x: x)})(input_dim=3, output_dim=3)
