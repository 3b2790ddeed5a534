import inspect
import shlex

import numpy as np
import pytest
from conftest import ROOT

from nnet.components import FLOAT, VECTOR, Property, UpdatableComponent, component_types, field, parameter
from nnet.components.catalog import BUILT_IN
from nnet.components.contract import base as registry
from nnet.components.contract.protocols import is_exact_on_request
from nnet.components.families import clipping, dropout, lstm
from nnet.devices import added, assign, column_sum, exp, kernel
from nnet.devices.replay.recording import on_host
from nnet.testing import check_component

TYPES = {name: kind for name, kind in component_types().items() if kind.__module__.startswith("nnet.")}


def test_all_of_kaldis_46_types_are_here():
    assert len(TYPES) >= 46
    assert TYPES.keys() == set(BUILT_IN)


@pytest.mark.parametrize("name", TYPES)
def test_component(name, device):
    for draw in range(4 if device.name == "cpu" else 1):
        assert check_component(TYPES[name], device, seed=1, draw=draw) == []


@kernel
def backward(x, dy, scales, dx_factor, rate):
    return dy * scales * dx_factor, column_sum(x * dy * rate)


@kernel
def careless_identity(x):
    return x * (exp(x) / exp(x))


class Sound(UpdatableComponent, registered=False):
    properties = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT
    scales = parameter("Scales", VECTOR)
    note = field("Note", FLOAT, 0.0)
    input_dim = property(lambda self: self.scales.cols)
    dx_factor = gradient_factor = 1.0

    def initialize(self, options):
        self.scales = options.normal((options.dim("dim"),), stddev=1, mean=1)

    def propagate(self, x, y, call):
        assign(y, x, self.scales)

    def backprop(self, x, y, dy, dx, to_update, call):
        rate, total = (to_update.learning_rate, added(to_update.scales)) if to_update else (0, None)
        backward(x, dy, self.scales, self.dx_factor, rate * self.gradient_factor, out=(dx, total))

    @classmethod
    def random_config(cls, rng):
        return {"dim": rng.integers(5, 50), "note": 0.5}


def write_without_note(self, writer):
    twin = self.copy()
    twin.note = 0.0
    Sound.write(twin, writer)


def shallow_copy(self, device=None):
    twin = Sound.copy(self, device)
    if device is None:
        vars(twin)["scales"] = self.scales
    return twin


def overflow(self, x, y, call):
    careless_identity(x, out=y)
    assign(y, y, self.scales)


FAULTS = {
    "none": ({}, None),
    "dx is 1% off": ({"dx_factor": 1.01}, "derivatives"),
    "the gradient is 1% off": ({"gradient_factor": 1.01}, "derivatives"),
    "the update goes downhill": ({"gradient_factor": -1.0}, "update helps"),
    "propagate does not add": ({"properties": Sound.properties | Property.PROPAGATE_ADDS}, "flags"),
    "backprop does not add": ({"properties": Sound.properties | Property.BACKPROP_ADDS}, "flags"),
    "it needs its input": ({"properties": Property.SIMPLE | Property.UPDATABLE}, "setting up"),
    "it is random": ({"propagate": lambda self, x, y, call: assign(y, x, call.rng.random())}, "flags"),
    "a field is lost on write": ({"write": write_without_note}, "round trip"),
    "a copy shares its numbers": ({"copy": shallow_copy}, "copy"),
    "scale does nothing": ({"scale": lambda self, factor: None}, "scale and add"),
    "the dot product is wrong": ({"dot": lambda self, other: 1.0}, "parameter vector"),
    "exp overflows": ({"propagate": overflow}, "large arguments"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_component_is_caught(fault, monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    members, check = FAULTS[fault]
    failed = [failure.check for failure in check_component(type("BrokenComponent", (Sound,), members))]
    assert check in failed if check else not failed


@pytest.mark.parametrize("name", TYPES)
def test_no_built_in_escapes_the_check_of_derivatives(name):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        assert is_exact_on_request(TYPES[name](rng=rng, **TYPES[name].random_config(rng)))


@pytest.mark.parametrize("term", ["df = dc * masks.forget", "+ dc * masks.forget"])
@pytest.mark.parametrize("seed", range(3))
def test_a_mask_that_is_dropped_from_the_lstms_backprop_is_caught(term, seed, monkeypatch):
    source, planted = inspect.getsource(lstm._lstm_backward.function), dict(vars(lstm))
    assert term in source
    exec(source.replace(term, term.replace("masks.forget", "1")), planted)
    monkeypatch.setattr(lstm, "_lstm_backward", planted["_lstm_backward"])
    draws = (check_component(lstm.LstmNonlinearityComponent, "reference", seed, draw) for draw in range(4))
    assert any(failure.check == "derivatives" for failures in draws for failure in failures)


def test_a_built_in_that_ignores_exact_is_caught(monkeypatch):
    def always_clips(self, x, y, dy, dx, to_update, call):
        clipping._clip_elements(dy, 0.5, out=dx)

    monkeypatch.setattr(clipping.ClipGradientComponent, "backprop", always_clips)
    (failure,) = check_component(clipping.ClipGradientComponent, "reference")
    assert "dx with call.exact" in failure.complaint


def seed_drawn_in_python(component, call):
    return call.seed(), on_host(lambda: [component.dropout_proportion])[0]


def proportion_read_in_python(component, call):
    rng = call.rng
    return on_host(lambda: [rng.integers(1 << 24)])[0], component.dropout_proportion


@pytest.mark.parametrize("fault", [seed_drawn_in_python, proportion_read_in_python])
def test_a_built_in_whose_replay_would_differ_is_caught(fault, monkeypatch):
    monkeypatch.setattr(dropout, "_seed_and_proportion", fault)
    monkeypatch.setattr(dropout.DropoutComponent, "random_config", lambda rng: {"dim": 9, "dropout_proportion": 0.5})
    (failure,) = check_component(dropout.DropoutComponent, "reference")
    assert (failure.check, failure.complaint[:32]) == ("replay", "in training, y differs at step 2")


def test_the_program_reports_each_device(program):
    lines = program("nnet-component-test", "--type=Tanh", "--num-components=2", text=True).stdout.splitlines()
    assert lines[0].startswith("cpu: 2 components in ")
    assert any(line.startswith("cuda") for line in lines)
    assert lines[-1].endswith(" passed, 0 failed")


def test_a_failure_prints_the_command_that_repeats_it(program, tmp_path):
    source = (ROOT / "tests/data/released/e905328/egs/custom_component/swish.py").read_text()
    (path := tmp_path / "my swish.py").write_text(source.replace("dy * gate +", "1.01 * dy * gate +"))
    flags = f"--import={path}", "--type=Swish", "--device=cpu", "--srand=7", "--num-components=1"
    first = program("nnet-component-test", *flags, check=False, text=True)
    complaint, command = first.stdout.splitlines()[:2]
    again = program(*shlex.split(command.partition("to repeat it:")[2]), check=False, text=True)
    assert (first.returncode, again.returncode) == (1, 1)
    assert "derivatives" in complaint and complaint in again.stdout
