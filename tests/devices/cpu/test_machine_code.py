"""The code for processors and systems that may not be at hand, which is read and not run."""

import re
from collections import Counter

import llvmlite.binding as llvm
import numpy as np
import pytest

from nnet import get_device
from nnet.devices.cpu import filters
from nnet.devices.cpu.codegen import filter_code, product_code, tiles, transposed_code
from nnet.devices.cpu.codegen.compiler import Host
from nnet.devices.cpu.scheduling import team

RASPBERRY_PI = Host("aarch64-unknown-linux-gnu", "cortex-a72", "+neon")
APPLE = Host("arm64-apple-darwin23.0.0", "apple-m1", "")  # LLVM may list no features there
AVX2 = Host("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")
AVX512 = Host("x86_64-unknown-linux-gnu", "icelake-server", "+avx,+avx2,+fma,+avx512f")
PRODUCTS = ["plain", "transposed", "filter", "filter gradient"]


def assembly(source, host):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(host.triple)
    machine = target.create_target_machine(host.cpu, host.features, opt=2, reloc="pic", jit=True)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_assembly(module)


def inner_loops(product, host, multiply_add):
    """The bodies of those that multiply, for a layer of 768 inputs and 96 outputs."""
    tile, gradient_tile = tiles.choose_tile(96, host), transposed_code.choose_tile(768, 96, host)
    if product == "plain":
        source = product_code.product_source(tile, host)
    elif product == "transposed":
        source = transposed_code.transposed_source(gradient_tile, host)
    elif product == "filter":
        source = filter_code.filter_source(filters.ALGORITHMS[3], tile, filters.FILTER_BLOCKING, host)
    else:
        source = filter_code.gradient_source(filters.ALGORITHMS[3], gradient_tile, filters.GRADIENT_BLOCKING, host)
    loops = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\t(?:b\.|j)\w+\t\1\n)", assembly(source, host), re.MULTILINE)
    bodies = [body for _, body in loops if multiply_add in body]
    assert bodies
    return bodies


@pytest.mark.parametrize("host", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_x86s_inner_loops_keep_everything_in_registers(host, product):
    longest = max(inner_loops(product, host, "vfmadd"), key=lambda body: body.count("vfmadd"))
    assert longest.count("vfmadd") >= len(longest.splitlines()) / 2
    assert "%rsp" not in longest


@pytest.mark.parametrize("host", [RASPBERRY_PI, APPLE], ids=["linux", "macos"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_neons_inner_loops_are_fused_multiply_adds_with_no_spills(host, product):
    for body in inner_loops(product, host, "fmla"):
        counts = Counter(line.split()[0].partition(".")[0] for line in body.splitlines())
        assert counts["fmla"] >= counts.total() / 2
        assert not counts.keys() & {"fmul", "fadd", "str", "stp", "stur"} and "[sp" not in body


@pytest.mark.parametrize("host", [RASPBERRY_PI, APPLE], ids=["linux", "macos"])
def test_arm_sets_and_restores_the_flushing_of_denormals(host):
    assert assembly(team._run_blocks_source(host), host).lower().count("msr\tfpcr") == 2


@pytest.mark.parametrize("cols", [1000, 1013])
def test_threads_download_only_the_rows_asked_for(cols, monkeypatch):
    device, values = get_device("cpu"), np.random.default_rng(0).random((200, cols + 3), np.float32)
    monkeypatch.setattr(device, "threads", 3)
    source, got, wide = device.matrix(values)[1::2, 2:-1], np.zeros((102, cols), np.float32), np.zeros((100, cols))
    device.start_downloads([(source, got[1:-1]), (source, wide)])()
    np.testing.assert_array_equal(got, np.pad(values[1::2, 2:-1], [(1, 1), (0, 0)]))
    np.testing.assert_array_equal(wide, values[1::2, 2:-1])
