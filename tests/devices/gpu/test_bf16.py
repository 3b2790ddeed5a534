"""Activations and their derivatives stored as bf16."""

import numpy as np
import pytest
from support.devices.gpus import REAL_GPUS, open_gpu

import nnet
import nnet.devices as d
from nnet.devices.gpu.counting import CountingDevice
from nnet.devices.kernels.storage import BF16
from nnet.devices.precision import rounded_to_bf16
from nnet.errors import DeviceError
from nnet.runtime.execution import forward
from nnet.runtime.precision.calibration import BUDGETS, Probe
from nnet.training.step.stepper import Minibatch, StepOptions, Stepper

NETWORK = """
input name=input dim=8
conv-relu-batchnorm-layer name=first height-in=8 height-out=8 time-offsets=0 height-offsets=-1,0,1 num-filters-out=2
conv-relu-batchnorm-layer name=conv height-in=8 height-out=8 time-offsets=-1,0 height-offsets=0,1 num-filters-out=4
tdnnf-layer name=block dim=32 bottleneck-dim=8 time-stride=1
output-layer name=output dim=4
"""


@pytest.mark.parametrize("kind", ["reference", "opencl", "gpu-form", *REAL_GPUS])
def test_a_store_rounds_to_the_nearest_and_a_tie_to_even(kind, monkeypatch):
    device = d.get_device(kind) if kind == "reference" else open_gpu(kind, monkeypatch)
    rng = np.random.default_rng(0)
    values = np.float32(rng.standard_normal(200) * 10.0 ** rng.integers(-30, 30, 200))
    known = {257: 256, 259: 260, -257.5: -258, 0: 0, np.inf: np.inf, np.nan: np.nan}
    matrix = device.empty_as(BF16, 1, len(values) + len(known))
    matrix.set([*values, *known])
    np.testing.assert_array_equal(matrix.numpy()[0], [*rounded_to_bf16(values), *known.values()])


def test_the_cpu_refuses_to_store_it():
    with pytest.raises(DeviceError, match="cpu cannot store matrices as bf16"):
        d.get_device("cpu").empty_as(BF16, 2, 2)


def test_only_what_a_product_would_round_anyway_is_stored_so(monkeypatch):
    device, stored = CountingDevice(), {}
    device.precisions = ("float32", "bf16")
    choose = forward.choose_bf16_storage

    def noting(plan, nodes, precisions):
        choose(plan, nodes, precisions)
        stored.update({name: node.output_type is BF16 for name, node in nodes.items()})

    monkeypatch.setattr(forward, "choose_bf16_storage", noting)
    config = """
        input name=input dim=8
        batchnorm-component name=raw
        relu-layer name=first dim=8
        relu-layer name=second dim=8
        fast-lstm-layer name=lstm cell-dim=8
        relu-layer name=pooled dim=8
        stats-layer name=pool config=mean+stddev(0:1:1:4)
        relu-layer name=last dim=8
        output-layer name=output dim=4
    """
    stepper = Stepper(nnet.Network.from_config(config, device, rng=0), StepOptions(precision="bf16"))
    stepper.step(Minibatch.from_arrays(np.zeros((2, 10, 8)), np.zeros((2, 6), int), 0))
    assert {name for name, is_bf16 in stored.items() if is_bf16} == {"first.relu", "last.affine", "last.relu"}


def test_the_budget_counts_the_error_that_no_single_layer_shows():
    """Here each layer after the first adds 0.3 of the error that is allowed, as a bypass between them would."""
    network = nnet.Network.from_config(NETWORK, CountingDevice(), rng=0)
    exact = np.tile([-1.0, 1.0], (1, 4, 1))

    def outputs_if_rounded(names):
        return exact + 0.3 * BUDGETS["bf16"].scores * (len(names) - 1)

    assert Probe(network).choose(dict.fromkeys("abcdefgh", 1.0), "bf16", exact, outputs_if_rounded) == [*"abcd"]


def trained(device, precision, is_replayed=True):
    rng = np.random.default_rng(0)
    network = nnet.Network.from_config(NETWORK, device, rng=0)
    before = np.concatenate([component.vectorize() for component in network.updatable().values()])
    stepper = Stepper(network, StepOptions(precision=precision), rng=0)
    with pytest.MonkeyPatch.context() as patch:
        if not is_replayed:
            patch.setattr("nnet.devices.replay.routines.is_recording", lambda: True)
        for _ in range(6):
            stepper.step(Minibatch.from_arrays(rng.standard_normal((4, 13, 8)), rng.integers(4, size=(4, 10)), 2))
    assert bool(stepper.replays.replays) == is_replayed
    return np.concatenate([component.vectorize() for component in network.updatable().values()]) - before


@pytest.mark.parametrize("kind", ["stand-in", *REAL_GPUS])
def test_training_in_it_is_near_float32_and_a_replay_has_the_plain_bits(kind, monkeypatch):
    """Merged kernels must round what they no longer store. The taps and long sums take a GPU's forms."""
    monkeypatch.setattr("nnet.devices.taps._FEWEST_ROWS", 8)
    monkeypatch.setattr("nnet.devices.gpu.product_forms._SHORTEST_PART", 16)
    monkeypatch.setattr("nnet.devices.gpu.products._SMALL_PRODUCT", 10_000)
    device = open_gpu(kind, monkeypatch)
    exact, rounded = trained("cpu", "float32"), trained(device, "bf16")
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
    assert np.array_equal(rounded, trained(device, "bf16", is_replayed=False))
