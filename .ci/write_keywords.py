"""Write nnet/keywords.pyi, which types the keywords of public functions. Run it after changing an option.

The stub has an `XKeywords` for each class `XOptions` whose keywords some module imports from `nnet.keywords`.
"""

import importlib
import re
from pathlib import Path

from nnet.options import Option, Options

PACKAGE = Path(__file__).parents[1] / "nnet"
STUB = PACKAGE / "keywords.pyi"

HEADING = """# Written by .ci/write_keywords.py from the Options classes. Do not edit.
from pathlib import Path
from typing import Literal, TypedDict
"""
TYPES = {"Seed": "int", "Path": "str | Path", "InputName": "str | Path", "TableName": "str | Path"}


def stub() -> str:
    sources = {path: path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
    imports = re.findall(r"from nnet\.keywords import (\([^)]*\)|.*)", "".join(sources.values()))
    classes = []
    for stem in sorted(set(re.findall(r"(\w+)Keywords", " ".join(imports)))):
        lines = [
            f"    {each.name}: {annotation(each)}\n" for each in find(f"{stem}Options", sources).declared().values()
        ]
        classes.append(f"\nclass {stem}Keywords(TypedDict, total=False):\n{''.join(lines)}")
    return HEADING + "".join(classes)


def find(name: str, sources: dict[Path, str]) -> type[Options]:
    (path,) = (path for path, text in sources.items() if f"\nclass {name}(" in text)
    module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    return getattr(importlib.import_module(module), name)


def annotation(option: Option) -> str:
    kind = TYPES.get(option.kind, option.kind)
    if option.choices:
        kind = "Literal[" + ", ".join(f'"{choice}"' for choice in option.choices) + "]"
    if option.repeats:
        kind = f"{kind} | list[{kind}] | tuple[{kind}, ...]"
    return f"{kind} | None" if option.optional else kind


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
