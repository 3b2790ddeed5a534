"""The code that only a GPU would run, as far as it can be tried without one."""

import numpy as np
import pytest
from support.devices import shapes
from support.devices.stand_in_cupy import opencl_cpu
from support.kaldi_jobs import NETWORKS

import nnet
from nnet.components import component_types
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.opencl.device import OpenClDevice
from nnet.testing import check_component
from nnet.training.step.stepper import Minibatch, StepOptions, Stepper


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_kernels_that_the_driver_allows_fewer_threads_than_the_device(shape):
    device = OpenClDevice(opencl_cpu(), gpu_geometry(max_threads=1024))
    device._largest_group = lambda function: 24
    shapes.SHAPES[shape](device)
    sizes = {built.lanes for built in device._by_text.values()}
    assert sizes == {16}


def test_a_gpu_that_allows_only_small_work_groups():
    device = OpenClDevice(opencl_cpu(), gpu_geometry(max_threads=24))
    assert check_component(component_types()["NormalizeComponent"], device) == []
    assert check_component(component_types()["AffineComponent"], device) == []


@pytest.mark.parametrize("layers", [1, 6])
def test_a_training_step_never_drains_the_queue_however_deep_the_network(layers):
    hidden = "".join(f"relu-batchnorm-layer name=h{n} input=Append(-1,0) dim=8\n" for n in range(layers))
    device, rng = nnet.get_device(opencl_cpu()), np.random.default_rng(0)
    network = nnet.Network.from_config(f"input name=input dim=3\n{hidden}output-layer name=output dim=4", device, 0)
    stepper = Stepper(network, StepOptions(), 0)
    for step in range(28):
        before = dict(vars(device.traffic))
        stepper.step(Minibatch.from_arrays(rng.standard_normal((8, 16, 3)), rng.integers(4, size=(8, 10)), 6))
        used = {name: count - before[name] for name, count in vars(device.traffic).items()}
        if step >= 20:  # it waits only for the objective and for the report
            assert (used["downloads"], used["early_waits"], used["synchronizations"]) == (2, 2, 0), used
            assert used["uploads"] <= 5, used  # inputs, labels, each section's variables, and new bases


def test_a_recurrence_does_not_wait_at_each_frame():
    network = nnet.Network.from_config(NETWORKS["recurrent"], opencl_cpu(), 0)
    traffic = network.device.traffic
    before = traffic.synchronizations + traffic.early_waits
    network.compute(np.zeros((40, 7)))
    assert traffic.synchronizations + traffic.early_waits - before == 1
