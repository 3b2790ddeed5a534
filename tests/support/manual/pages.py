"""The pages of the manual, and their blocks."""

import re
from typing import NamedTuple

from conftest import ROOT

PATHS = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("egs/*/README.md")),
]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in PATHS}


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks(page):
    return [Block(*found) for found in re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$', page, re.M | re.S)]
