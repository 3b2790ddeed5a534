"""The cpu device on other vector widths and numbers of threads than this machine would choose."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import toy_training as toy
from support.devices.arc_checks import check_every_form

import nnet
from nnet.components import component_types
from nnet.devices import matmul
from nnet.devices.cpu import CpuDevice
from nnet.devices.cpu.codegen.compiler import Compiler, Host, this_host
from nnet.devices.cpu.codegen.kernel_code import kernel_source
from nnet.devices.cpu.scheduling.team import default_threads
from nnet.testing import check_component

SOME = [
    component_types()[f"{name}Component"] for name in ("Tdnn", "LogSoftmax", "LstmNonlinearity", "Permute", "Dropout")
]


@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_narrower_vectors(cpu, features):
    if not this_host().has("avx2"):
        pytest.skip("this processor lacks AVX2")
    device = CpuDevice("cpu")
    device.compiler = Compiler(Host(this_host().triple, cpu, features))
    assert [failure for kind in SOME for failure in check_component(kind, device)] == []
    check_every_form(device, sequences=19)


@pytest.mark.parametrize(
    "host",
    [
        Host("aarch64-unknown-linux-gnu", "generic", "+neon"),
        Host("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
    ],
    ids=["arm", "avx512"],
)
def test_the_code_compiles_for_other_processors(host):
    device = CpuDevice("cpu")
    for kind in SOME:
        check_component(kind, device)
    check_every_form(device, sequences=19)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features)
    assert kernel_source in {write for write, *_ in device._functions}
    for write, *settings in device._functions:
        assert machine.emit_object(llvm.parse_assembly(write(*settings, host))).startswith(b"\x7fELF")


def test_the_code_for_sixteen_lanes_on_any_processor():
    """LLVM splits the vectors, so this runs all of the AVX-512 form but its instructions."""

    class Wide(Host):
        def has(self, feature):
            return feature == "avx512f" or super().has(feature)

    device = CpuDevice("cpu")
    device.compiler = Compiler(Wide(*this_host()))
    assert check_component(component_types()["TdnnComponent"], device) == []
    check_every_form(device, sequences=19)
    a, b = np.random.default_rng(0).standard_normal((2, 300, 100))
    for rows, cols in [(20, 100), (100, 20), (63, 64)]:
        left, right, gradient = device.matrix(a[:, :rows]), device.matrix(b[:, :cols]), device.empty(rows, cols)
        matmul(gradient, left.T, right)
        np.testing.assert_allclose(gradient.numpy(), a[:, :rows].T @ b[:, :cols], atol=1e-3)
        matmul(left, right, gradient.T)
        np.testing.assert_allclose(left.numpy(), b[:, :cols] @ gradient.numpy().T, atol=1e-2)


def test_threads_do_not_change_the_result():
    config, results = toy.NETWORK.replace("dim=12", "dim=300"), []
    for threads in (1, 3):
        device = CpuDevice("cpu")
        device.threads = threads
        nnet.train(model := nnet.Network.from_config(config, device, 0), *toy.data(60), num_epochs=2, minibatch_size=30)
        results.append(model.compute(toy.data()[0]["utt000"]))
    np.testing.assert_allclose(*results, atol=1e-3)


def test_threads_follow_the_environment(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 2, 4}, raising=False)
    for asked, threads in [("2", 2), ("8", 3), ("", 3)]:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert default_threads() == threads
