"""What people expect of the programs, beyond Kaldi's results."""

import os
import re
from pathlib import Path

import pytest
from conftest import ROOT

import nnet

INPUT = "input-node name=input dim=2\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chain_of_nodes(*inputs):
    """Each input may call the node before it `{}`."""
    lines, last = [INPUT, "component name=t type=TanhComponent dim=2\n"], "input"
    for number, descriptor in enumerate(inputs):
        lines.append(f"component-node name=n{number} component=t input={descriptor.format(last)}\n")
        last = f"n{number}"
    return "".join(lines) + f"output-node name=output input={last}\n"


PAST_A_LIMIT = {
    "modulus, 2000, is past the limit of 1000": chain_of_nodes("Round({}, 2000)"),
    "modulus, 1001, is past the limit of 1000": chain_of_nodes("Round({}, 77)", "Round({}, 13)"),
    "up to 100000 frames": chain_of_nodes(*["Offset({}, 100000)"] * 4),
}


@pytest.mark.parametrize("complaint", PAST_A_LIMIT)
def test_a_network_that_others_would_refuse_is_not_made(complaint, cli):
    Path("config").write_text(PAST_A_LIMIT[complaint])
    nnet.Network.from_config(chain_of_nodes("{}")).write("small.raw")
    assert complaint in cli("init", "config", "out", status=1).err
    assert complaint in cli("copy", "--nnet-config=config", "small.raw", "out", status=1).err
    assert not Path("out").exists()


@pytest.mark.parametrize("descriptor", ["ReplaceIndex({}, t, 0)", "Offset({}, 0, 1)"])
def test_a_network_that_egs_can_feed_is_still_made(descriptor, cli):
    Path("config").write_text(chain_of_nodes(descriptor))
    assert "only on egs" in cli("init", "config", "out").err


@pytest.mark.parametrize("name", ["am-info", "info"])
def test_verbose_2_gives_singular_values_where_kaldi_does(name, cli, kaldi):
    xconfig = """input name=input dim=12
    tdnnf-layer name=tdnnf dim=12 bottleneck-dim=3 time-stride=1
    linear-component name=linear dim=4
    output-layer name=output dim=5 param-stddev=1"""
    nnet.Network.from_config(xconfig, rng=0).write("raw")
    kaldi("nnet3-am-init", ROOT / "tests/data/formats/plain.trans", "raw", "mdl")
    pattern = r"col-norms=\[.*?\], (\S+-singular-values=\[.*?\])"
    wanted = re.findall(pattern, kaldi(f"nnet3-{name}", "--verbose=2", "mdl", text=True).stdout)
    assert len(wanted) == 4 and re.findall(pattern, cli(name, "--verbose=2", "mdl").out) == wanted
    assert "singular" not in cli(name, "--verbose=1", "mdl").out


def test_a_name_that_the_terminal_cannot_print_is_escaped(program):
    Path("f").write_bytes("ключ [ 1 0 ]\nb".encode() + b"\xff [ 0 1 ]\n")
    Path("c").write_text("--feats=f\n--targets=f\ninput name=input dim=2\noutput-layer name=output dim=2\n")
    done = program("nnet-train", "c", "--print-predictions", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert rb"\u043a\u043b\u044e\u0447: [1 0]" in done.stdout and b"b\xff: [0 1]" in done.stdout
