"""The manual's lists, flags, defaults and links are held to the code."""

import fnmatch
import functools
import io
import os
import re
import tomllib
from contextlib import redirect_stdout

import pytest
from conftest import ROOT
from support.manual.pages import PAGES

import nnet
from nnet import limits
from nnet.cli import run
from nnet.cli.programs import NAMESAKES, PROGRAMS
from nnet.components.catalog import BUILT_IN
from nnet.xconfig.layer import LAYER_TYPES


@functools.cache
def help_of(program):
    with redirect_stdout(io.StringIO()) as printed:
        run([program, "--help"])
    return printed.getvalue()


def defaults_of(program):
    """By flag, with None where the help states none."""
    defaults = {}
    for flag, text in re.findall(r"^  (--[\w.-]+)=(.*(?:\n {3,}.*)*)", help_of(program), re.M):
        stated = re.search(r"\(default: (\S+)\)$", " ".join(text.split()))
        defaults[flag] = stated and stated[1]
    return defaults


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def section(name, heading):
    return PAGES[name].partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def unmatched(names, patterns):
    return [name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def as_value(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.mark.parametrize("program", ["train", "finetune", "compute", "export"])
def test_every_flag_of_the_main_programs_is_explained(program):
    """Those of features and i-vectors are Kaldi's, and are left to `--help`."""
    flags = defaults_of(program).keys() - defaults_of("features").keys() - defaults_of("ivectors").keys()
    explained = set(re.findall(r"`(--[\w.-]+)", "".join(PAGES.values())))
    assert len(flags) > 3 and flags - explained == set()


def test_every_flag_that_is_named_exists():
    known = set(re.findall(r"--[\w.-]*\w", "".join(map(help_of, PROGRAMS))))
    of_scripts = re.findall(r'"(--[\w-]+)"', "".join(path.read_text("utf-8") for path in ROOT.glob("egs/**/*.py")))
    examples = ["--name", "--optimization.optimize", "--targets.*", "--objective.*"]
    named = re.findall(r"`(--[\w.-]*\w)", "".join(page for name, page in PAGES.items() if name != "docs/testing.md"))
    assert unmatched(set(named) - known, [*of_scripts, *examples]) == []


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("docs/training.md", "train"),
        ("docs/training-step.md", "train"),
        ("docs/chain.md", "chain-train"),
        ("docs/finetuning.md", "finetune"),
        ("docs/programs.md", "compute"),
    ],
)
def test_the_defaults_in_tables_are_the_programs(name, program):
    actual = defaults_of(program)
    rows = re.findall(r"^\| `(--[\w.-]+)` \| `?([\w.-]+)`? \|", PAGES[name], re.M)
    stated = {flag: as_value(default) for flag, default in rows if actual.get(flag)}
    assert len(stated) >= 3 and stated == {flag: as_value(actual[flag]) for flag in stated}


def test_the_limits_are_listed():
    rows = re.findall(r"`(MAX_\w+)` \| (\S+)", PAGES["docs/limits.md"])
    listed = {name: int(value.replace(",", "")) for name, value in rows}
    assert listed == {name: value for name, value in vars(limits).items() if name.isupper()}


def test_the_api_programs_and_extras_are_listed():
    assert [
        name for name in nnet.__all__ if not re.search(rf"`(nnet\.)?{name}\b|import .*{name}", "".join(PAGES.values()))
    ] == []
    assert [name for name in PROGRAMS if not re.search(rf"`nnet[ -]{name}[ `]", PAGES["docs/programs.md"])] == []
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() <= quoted(PAGES["docs/platforms.md"])


def test_the_components_and_layers_are_listed():
    table = section("docs/components.md", "Kaldi types").partition("|")[2]
    assert {f"{name}Component" for name in quoted(table)} == set(BUILT_IN)
    ours = [keyword for keyword, layer in LAYER_TYPES.items() if layer.build.__module__.startswith("nnet.")]
    assert unmatched(ours, quoted(section("docs/xconfig.md", "Layers"))) == []


def test_kaldis_namesakes_are_listed():
    first_table = section("docs/kaldi.md", "Programs").split("\n\n")[1]
    assert {name for name in quoted(first_table) if not name.startswith(("nnet-", "--"))} == NAMESAKES.keys()


def test_each_of_kaldis_nnet3_programs_has_its_row(kaldi):
    installed = os.listdir(os.environ["KALDI_BIN"].split(":")[0])
    programs = [name for name in installed if name.startswith(("nnet3-", "chain-"))]
    assert len(programs) > 50 and unmatched(programs, quoted(section("docs/kaldi.md", "Programs"))) == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_paths_lead_somewhere(name):
    path = ROOT / name
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        linked = path.parent / (target or path.name)
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked.read_text("utf-8")), anchor
    source_paths = re.findall(r"`((?:nnet|tests|\.ci)/[a-z_/]+(?:\.py)?)`", PAGES[name])
    assert [each for each in source_paths if not (ROOT / each).exists()] == []


def test_the_readme_leads_to_every_page():
    assert [
        name for name in PAGES if name != "README.md" and name.removesuffix("/README.md") not in PAGES["README.md"]
    ] == []
