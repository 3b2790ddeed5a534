"""The code that only a GPU would run, as far as it can be tried without one."""

import sys

import numpy as np
import pytest
from devices import stand_in_cupy
from devices.test_arcs import check_every_form
from programs.kaldi_jobs import NETWORKS
from training import toy

import nnet
from nnet.components import component_types
from nnet.devices.cuda import CudaDevice
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.program import CUDA
from nnet.devices.opencl import OpenClDevice
from nnet.testing import check_component
from nnet.training.step import Minibatch, StepOptions, Stepper

OURS = [kind for kind in component_types().values() if kind.__module__.startswith("nnet.")]


@pytest.fixture(scope="module")
def stand_in():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", stand_in_cupy)
        return CudaDevice("cuda:0")


def test_a_wrong_kernel_does_not_compile():
    with pytest.raises(RuntimeError, match="undefined"):
        stand_in_cupy.compile_for_a_gpu("__global__ void f() { missing(); }")


def test_nvrtc_compiles_the_kernels_of_every_component():
    device = OpenClDevice("opencl:0")
    build = device._build
    device._build = lambda program: stand_in_cupy.compile_for_a_gpu(program.source(CUDA)) or build(program)
    for kind in OURS:
        assert check_component(kind, device, seed=1) == []


@pytest.mark.parametrize("name", ["Tdnn", "TimeHeightConvolution", "BatchNorm", "LogSoftmax", "Permute"])
def test_components_through_the_cupy_calls(name, stand_in):
    assert check_component(component_types()[f"{name}Component"], stand_in, seed=1) == []


def test_sums_over_arcs_through_nvrtc_and_the_cupy_calls(stand_in):
    check_every_form(stand_in, sequences=3)


def test_training_through_the_cupy_calls(stand_in):
    models = [nnet.Network.from_config(toy.NETWORK, device, rng=0) for device in (stand_in, "cpu")]
    for model in models:
        nnet.train(model, *toy.data(8), num_epochs=1, minibatch_size=4, learning_rate=0.01)
    for name, component in models[0].updatable().items():
        np.testing.assert_allclose(component.vectorize(), models[1].components[name].vectorize(), atol=1e-3)


def test_a_gpu_that_allows_only_small_work_groups():
    device = OpenClDevice("opencl:0", gpu_geometry(max_threads=24))
    assert check_component(component_types()["NormalizeComponent"], device) == []
    assert check_component(component_types()["AffineComponent"], device) == []


@pytest.mark.parametrize("layers", [1, 6])
def test_a_training_step_waits_for_the_device_once_however_deep_the_network(layers):
    hidden = "".join(f"relu-batchnorm-layer name=h{n} input=Append(-1,0) dim=8\n" for n in range(layers))
    device, rng = nnet.get_device("opencl"), np.random.default_rng(0)
    network = nnet.Network.from_config(f"input name=input dim=3\n{hidden}output-layer name=output dim=4", device, 0)
    stepper = Stepper(network, StepOptions(), 0)
    for step in range(28):
        before = dict(vars(device.traffic))
        stepper.step(Minibatch.from_arrays(rng.standard_normal((8, 16, 3)), rng.integers(4, size=(8, 10)), 6))
        used = {name: count - before[name] for name, count in vars(device.traffic).items()}
        assert step < 20 or (used["downloads"] == used["synchronizations"] == 1 and used["uploads"] <= 4), used


def test_a_recurrence_does_not_wait_at_each_frame():
    network = nnet.Network.from_config(NETWORKS["recurrent"], "opencl", 0)
    before = network.device.traffic.synchronizations
    network.compute(np.zeros((40, 7)))
    assert network.device.traffic.synchronizations - before == 1
