"""Our programs in the place of Kaldi's: their flags, and links under their names."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import nnet
from nnet.cli.programs import NAMESAKES, PROGRAMS

CONFIG = "input-node name=input dim=2\noutput-node name=output input=Offset(input, 3)\n"


@pytest.mark.parametrize("name", NAMESAKES)
def test_every_flag_of_kaldis_is_taken_with_its_default(name, kaldi, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listing = kaldi(name, "--help", check=False, text=True).stderr
    defaults = dict(re.findall(r'^  --([\w.-]+) +: .*? \(\w+, default = "?([^"\n]*?)"?\)$', listing, re.M | re.S))
    assert defaults.keys() == set(re.findall(r"^  --([\w.-]+) +:", listing, re.M)) >= {"verbose"}
    flags = [f"--{flag}={value}" for flag, value in defaults.items() if flag != "help"]
    # Flags are read first, so a complaint about the arguments shows that all passed. Three choose nnet-train's form.
    arguments = ["--device=cpu", *["absent"] * 3] if name == "nnet3-train" else []
    log = cli(name, *flags, *arguments, status=1).err
    assert re.search("ERROR .*(arguments are required|absent: cannot read)", log), log


def test_kaldi_has_no_namesake_that_the_table_lacks(kaldi):
    folder = os.environ["KALDI_BIN"].split(":")[0]
    assert {f"nnet3-{name}" for name in PROGRAMS} & set(os.listdir(folder)) <= NAMESAKES.keys()


def test_ignored_flags_are_documented_as_such(cli):
    assert "--cache-capacity" in cli("xvector-compute", "--help").out.partition("accepted and ignored")[2]


@pytest.mark.parametrize("name", ["", *PROGRAMS])
def test_version(name, cli):
    assert re.fullmatch(f"nnet[ -]?{name} {nnet.__version__}\n", cli(*name.split(), "--version").out)


def test_links_run_this_python_and_this_nnet_from_anywhere(cli, tmp_path):
    links = tmp_path / "my $bin"
    cli("link-as-kaldi", links)
    cli("link-as-kaldi", links)
    assert {path.name for path in links.iterdir() if path.is_symlink()} == set(NAMESAKES)
    (tmp_path / "numpy.py").write_text("raise SystemExit('imported from the working folder')")
    script = "nnet3-init - 'a b.raw' && nnet3-info 'a b.raw'; nnet3-info absent"
    done = subprocess.run(
        ["/bin/sh", "-c", script], input=CONFIG, env={"PATH": str(links)}, cwd=tmp_path, capture_output=True, text=True
    )
    assert "right-context: 3" in done.stdout and done.returncode == 1


def test_links_follow_the_copy_of_nnet_that_made_them(tmp_path):
    installed = tmp_path / "site 'packages'"
    shutil.copytree(ROOT / "nnet", installed / "nnet")
    with open(installed / "nnet" / "__init__.py", "a") as file:
        file.write("__version__ = 'installed'\n")
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-m", "nnet", "link-as-kaldi", "bin"], cwd=tmp_path, env=environment, check=True)
    assert subprocess.check_output([tmp_path / "bin/nnet3-copy", "--version"], env={}) == b"nnet-copy installed\n"


def test_links_replace_nothing_of_anyone_elses(cli, tmp_path):
    (tmp_path / "nnet3-copy").write_text("Kaldi's")
    (tmp_path / "nnet3-info").symlink_to("../src/nnet3-info")
    assert "nnet3-copy, nnet3-info" in cli("link-as-kaldi", tmp_path, status=1).err
    assert (tmp_path / "nnet3-copy").read_text() == "Kaldi's" and len(list(tmp_path.iterdir())) == 2
