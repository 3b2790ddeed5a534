"""A mkdocs hook that writes the reference: from the programs' flags, the docstrings, and the fields and options."""

import importlib
import inspect
import io
import json
import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import get_type_hints

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

import nnet
from nnet.cli import run
from nnet.cli.programs import PROGRAMS, WITHOUT_SCRIPT
from nnet.components import Component, Property, UpdatableComponent, component_types
from nnet.components.config_keys import keys_help
from nnet.components.contract.base import picks_frames
from nnet.components.fields import Role, config_keys_of
from nnet.finetuning.report import FinetuneReport
from nnet.options import Option, Options, as_text
from nnet.training.run.metrics import Metrics
from nnet.xconfig.layer import LAYER_TYPES

PUBLIC_MODULES = ("nnet", "nnet.speech", "nnet.components", "nnet.devices", "nnet.torch", "nnet.testing")

# The public methods and properties of each class. Listing one here promises that it stays.
MEMBERS = {
    "Network": """from_config write compute embed stream forward with_output with_precision weights set_weights
        add_config edit copy scale add set_learning_rate info context dim input_dims output_dims num_parameters""",
    "Gradients": "weights inputs",
    "RandomAccessTable": "keys rows close",
    "Sgd": "apply",
    "Stream": "push finish",
    "TableWriter": "write close",
    "Audio": "samples rate key",
    "AudioStream": "push finish",
    "Features": "compute",
    "Recording": "key read duration",
    "ModelFolder": "compute compute_all embed inputs stream sample_rate frame_shift",
    "Component": """input_dim output_dim forward info copy scale add parameters read write to_bytes from_bytes
        initialize check require details properties propagate backprop store_stats
        needs computable arrange layout random_config random_input""",
    "UpdatableComponent": """num_parameters dot perturb vectorize unvectorize set_learning_rate set_as_gradient
        add_gradient""",
    "ReadsOffsets": "time_offsets required_time_offsets",
    "ExportsItself": "export",
    "Call": "training exact layout memo seed at_offsets",
    "Options": "integer dim number boolean integers matrix vector normal",
    "Property": " ".join(Property.__members__),
    "Spliced": "of",
    "Selection": "of",
    "Device": "empty zeros matrix synchronize",
    "Matrix": "shape T row_range columns split numpy item set",
    "Failure": "check complaint config",
}

# Their constructors are left out: a function makes them, or they take only what is listed elsewhere.
WITHOUT_CONSTRUCTOR = """Network Stream AudioStream ModelFolder Recording Speaker MfccOptions FbankOptions
    ReadsOffsets ExportsItself RunningStatistics UpdatableComponent Call Options Matrix Expr"""

# The types that public functions return.
RESULTS = (Metrics, FinetuneReport)

CONSTANTS = {
    "nnet.components": "the kinds of value that a `field` or `parameter` may hold",
    "nnet.devices": "whether `Arcs` sum probabilities or their logarithms",
}

_ROLES = {
    Role.SETTING: "a setting",
    Role.PARAMETER: "trained",
    Role.SUM: "a statistic: a sum",
    Role.MEAN: "a statistic: a mean",
    Role.RMS: "a statistic: a root mean square",
    Role.LEGACY: "only in older files",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {"programs": programs(), "api": api(), "components": components(), "layers": layers()}
    for name, paragraphs in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n\n".join(paragraphs)))
    return files


def programs() -> Iterator[str]:
    yield "# Programs and their flags"
    yield "This is each program's `--help`. [Programs](../programs.md) explains what they share."
    for program in PROGRAMS:
        with redirect_stdout(io.StringIO()) as printed:
            run([program, "--help"])
        yield f"## nnet {program}" if program in WITHOUT_SCRIPT else f"## nnet-{program}"
        yield _verbatim(printed.getvalue())


def api() -> Iterator[str]:
    yield "# The Python API"
    yield "[Python](../python.md) has examples. Kaldi's components have [a page of their own](components.md)."
    shown = list(component_types().values())
    for module_name in PUBLIC_MODULES:
        yield f"## {module_name}"
        module = importlib.import_module(module_name)
        for name in module.__all__:
            if (value := getattr(module, name)) not in shown and not name.isupper():
                shown.append(value)
                yield _entry(module_name, name, value)
        if constants := [name for name in module.__all__ if name.isupper()]:
            yield "### Constants"
            yield f"{_listed(constants)}: {CONSTANTS[module_name]}."
    yield "## Keywords"
    yield "A function whose `**options` are `XKeywords` takes those of `XOptions`. Each is [a flag](programs.md) too."
    for options in sorted(_option_classes(), key=lambda each: each.__name__):
        yield f"### {options.__name__}"
        yield _table(["Keyword", "Default", "Allowed", "Meaning"], map(_option_row, options.declared().values()))
    yield "## Results"
    for kind in RESULTS:
        yield f"### {kind.__name__}"
        types = get_type_hints(kind)
        yield _verbatim("\n".join(f"{name}: {inspect.formatannotation(each)}" for name, each in types.items()))


def _option_classes() -> set[type[Options]]:
    names = [each.name for each in pkgutil.walk_packages(nnet.__path__, "nnet.")]
    values = (
        each for name in names if name.endswith("options") for each in vars(importlib.import_module(name)).values()
    )
    return {each for each in values if isinstance(each, type) and issubclass(each, Options)} - {Options}


def _option_row(option: Option) -> list[str]:
    limits = " and ".join(f"{words} {as_text(limit)}" for words, limit in option.bounds.items())
    meaning = _escaped(option.help).replace("|", "&#124;")
    return [f"`{option.name}`", f"`{option.default!r}`", _listed(option.choices) or limits, meaning]


def _members(name: str, kind: type) -> list[str]:
    """mkdocstrings would silently leave out one that has been renamed."""
    members = MEMBERS[name].split()
    if missing := set(members) - {*dir(kind), *inspect.get_annotations(kind)}:
        raise PluginError(f"{name} has no {', '.join(sorted(missing))}, which the reference promises")
    return members


def _entry(module_name: str, name: str, value: type) -> str:
    """This has mkdocstrings show the name's signature and docstring."""
    members = _members(name, value) if name in MEMBERS else False
    options = {
        "members": members,
        "inherited_members": members,
        "merge_init_into_class": name not in WITHOUT_CONSTRUCTOR.split(),
    }
    return f"::: {module_name}.{name}\n    options: {json.dumps(options)}"


def components() -> Iterator[str]:
    yield "# Component types"
    yield "Each has its config keys, and then its fields in the order of a model file."
    for name, kind in sorted(component_types().items()):
        keys = keys_help(config_keys_of(kind))
        summary, _, details = (kind.__doc__ or "").removesuffix(keys).strip().partition("\n\n")
        yield f"## {name}"
        yield " ".join([_escaped(summary), *_traits(kind)])
        yield _verbatim(f"{details}\n\n{keys}")
        yield _table(["Token", "Attribute", "What it is"], _field_rows(kind))


def _traits(kind: type[Component]) -> Iterator[str]:
    if issubclass(kind, UpdatableComponent):
        yield "It is updatable."
    if picks_frames(kind):
        yield "It picks its input frames."


def _field_rows(kind: type[Component]) -> Iterator[list[str]]:
    for field in kind.fields:
        if field.token:
            attribute = "" if field.name.startswith("_") else f"`{field.name}`"
            yield [f"`<{field.token}>`", attribute, _ROLES[field.role]]


def layers() -> Iterator[str]:
    yield "# xconfig layers"
    yield "[xconfig](../xconfig.md#layers) says how to read the defaults."
    alike = defaultdict(list)
    for keyword, (build, defaults) in LAYER_TYPES.items():
        alike[inspect.getdoc(build) or "", tuple(defaults.items())].append(keyword)
    for (summary, options), (first, *others) in alike.items():
        yield f"## {first}"
        if others:
            yield f"Also {_listed(others)}."
        yield _escaped(summary)
        yield _table(["Option", "Default"], ([f"`{key}`", _as_typed(default)] for key, default in options))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _as_typed(default: object) -> str:
    text = str(default).lower() if isinstance(default, bool) else str(default)
    return f"`{text}`" if text else ""


def _escaped(prose: str) -> str:
    """A docstring's stars are products, not emphasis."""
    pieces = prose.split("`")
    pieces[::2] = [piece.replace("*", r"\*") for piece in pieces[::2]]
    return "`".join(pieces)


def _verbatim(text: str) -> str:
    return "\n".join(["```text", text.strip("\n"), "```"])


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---" for _ in heading]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])
