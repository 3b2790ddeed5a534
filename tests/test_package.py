import subprocess
import sys
import tomllib

from conftest import ROOT

from nnet.cli.programs import PROGRAMS, WITHOUT_SCRIPT


def test_training_on_the_cpu_imports_no_extra(tmp_path):
    script = f"import sys, nnet.cli; nnet.cli.main(['train', 'conf/xor.conf', '--out={tmp_path}']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "llvmlite" in modules and not {"cupy", "pyopencl", "onnx", "mpi4py", "matplotlib", "torch", "vosk"} & set(
        modules
    )


def test_every_program_has_a_script_a_console_script_and_help(cli):
    names = {f"nnet-{name}" for name in PROGRAMS if name not in WITHOUT_SCRIPT}
    assert {path.name for path in (ROOT / "bin").iterdir()} == names
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]) == {"nnet", *names}
    for name in PROGRAMS:
        assert "usage: nnet" in cli(name, "--help").out
