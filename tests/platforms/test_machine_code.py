"""The code for processors and systems that may not be at hand, which is read and not run."""

import re
from collections import Counter

import llvmlite.binding as llvm
import pytest

from nnet.devices.cpu import product_code, team, transposed_code
from nnet.devices.cpu.compiler import Host

RASPBERRY_PI = Host("aarch64-unknown-linux-gnu", "cortex-a72", "+neon")
APPLE = Host("arm64-apple-darwin23.0.0", "apple-m1", "")  # LLVM may list no features there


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


@pytest.mark.parametrize("host", [RASPBERRY_PI, APPLE], ids=["linux", "macos"])
@pytest.mark.parametrize("transposed", [False, True])
def test_neons_inner_loops_are_fused_multiply_adds_with_no_spills(host, transposed):
    if transposed:
        source = transposed_code.transposed_source(transposed_code.choose_tile(768, 96, host), host)
    else:
        source = product_code.product_source(product_code.choose_tile(96, host), host)
    inner_loops = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", assembly(source, host), re.MULTILINE)
    bodies = [body for _, body in inner_loops if "fmla" in body]
    assert bodies
    for body in bodies:
        counts = Counter(line.split()[0].partition(".")[0] for line in body.splitlines())
        assert counts["fmla"] >= counts.total() / 2
        assert not counts.keys() & {"fmul", "fadd", "str", "stp", "stur"} and "[sp" not in body


@pytest.mark.parametrize("host", [RASPBERRY_PI, APPLE], ids=["linux", "macos"])
def test_arm_sets_and_restores_the_flushing_of_denormals(host):
    assert assembly(team._run_blocks_source(host), host).lower().count("msr\tfpcr") == 2
