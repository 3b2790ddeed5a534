"""Which module may import which. Every import counts: inside a function, or for type checkers only."""

import ast
import graphlib
import re

from conftest import ROOT

# Each imports only from those before it. The modules that are not listed, such as errors.py, come first.
LAYERS = [
    "formats",
    "devices",
    "optim",
    "components",
    "graph",
    "xconfig",
    "runtime",
    "network",
    "objectives",
    "training",
    "speech",
    "corpora",
    "words",
    "finetuning",
    "export",
    "torch",
    "testing",
    "tasks",
    "cli",
    "__main__",
]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nnet").rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in PATHS else node.module


IMPORTS = {module: set(imported_by(path)) & PATHS.keys() for module, path in PATHS.items()}


def rank(module):
    if module == "nnet":  # it gathers the public API
        return LAYERS.index("cli") - 0.5
    name = module.split(".")[1]
    assert name in LAYERS or not (ROOT / "nnet" / name).is_dir(), f"{name} has no place among the layers"
    return LAYERS.index(name) if name in LAYERS else -1


def test_each_layer_imports_only_from_those_before_it():
    assert [(module, other) for module in IMPORTS for other in IMPORTS[module] if rank(other) > rank(module)] == []


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # a CycleError lists the modules
    assert order.index("nnet.graph.graph") < order.index("nnet.network")


def test_nothing_probes_with_hasattr_or_compares_a_types_name():
    found = []
    for module, path in PATHS.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            text = ast.unparse(node) if isinstance(node, ast.Call | ast.Compare) else ""
            if text.startswith("hasattr(") or (
                isinstance(node, ast.Compare) and re.search(r"type [=!]= '\w+Component'", text)
            ):
                found.append((module, text))
    assert found == []
