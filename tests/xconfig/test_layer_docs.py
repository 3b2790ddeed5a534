"""docs/xconfig.md is held to the code. Run this file as a script to rewrite the page's list of layers."""

import re
from collections import defaultdict
from pathlib import Path

from nnet.formats.config import parse_config
from nnet.xconfig import expand
from nnet.xconfig.layer import LAYER_TYPES

PAGE = Path(__file__).parents[2] / "docs" / "xconfig.md"
HEADING = "| Keywords | What it is | Options and defaults |\n"


def option(key, default):
    return (
        f"`{key}`" if default == "" else f'`{key}="{default}"`' if "=" in str(default) else f"`{key}={default}`".lower()
    )


def current_page():
    keywords = defaultdict(list)
    for keyword, (build, defaults) in LAYER_TYPES.items():
        options = " ".join(option(key, default) for key, default in defaults.items() if key != "input")
        keywords[build.__doc__, options].append(f"`{keyword}`")
    rows = [f"| {' '.join(names)} | {summary} | {options} |\n" for (summary, options), names in keywords.items()]
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "|---|---|---|\n" + "".join(rows)


def test_the_list_of_layers_is_current():
    assert PAGE.read_text() == current_page(), f"run: python {__file__}"


def test_the_examples_run(monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.S)
    networks = [expand(parse_config(text, "x")) for kind, text in blocks if kind == "xconfig"]
    assert networks and all(lines[-1].first == "output-node" for lines in networks)
    monkeypatch.setitem(LAYER_TYPES, "gated-layer", None)  # so that the example's layer is removed afterwards
    exec("".join(text for kind, text in blocks if kind == "python"), {})
    lines = expand(parse_config("input name=input dim=4\ngated-layer name=g dim=3", "x"))
    assert lines[-1].values == {"name": "g.gated", "component": "g.gated", "input": "Append(g.value, g.sigmoid)"}


if __name__ == "__main__":
    PAGE.write_text(current_page())
