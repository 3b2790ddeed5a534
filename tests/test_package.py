import ast
import subprocess
import sys
import tomllib

from conftest import ROOT

from nnet.cli import PROGRAMS

LAYERS = ["formats", "devices", "optim", "components", "xconfig", "training", "export", "testing", "cli"]
LATE = set()


def test_each_layer_imports_only_from_those_below_it():
    upward = set()
    for path in (ROOT / "nnet").glob("*/**/*.py"):
        name = path.relative_to(ROOT / "nnet")
        above = LAYERS[LAYERS.index(name.parts[0]) + 1 :]
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else []
            modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            upward |= {
                (name.as_posix(), layer) for layer in above for m in modules if m.split(".")[:2] == ["nnet", layer]
            }
    assert upward == LATE


def test_training_on_the_cpu_imports_no_extra(tmp_path):
    script = f"import sys, nnet.cli; nnet.cli.main(['train', 'conf/xor.conf', '--out={tmp_path}']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "llvmlite" in modules and not {"cupy", "pyopencl", "onnx", "mpi4py", "matplotlib"} & set(modules)


def test_every_program_has_a_script_a_console_script_and_help(cli):
    names = {f"nnet-{name}" for name in PROGRAMS if name != "devices"}
    assert {path.name for path in (ROOT / "bin").iterdir()} == names
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]) == {"nnet", *names}
    for name in PROGRAMS:
        assert "usage: nnet" in cli(name, "--help").out
