"""Every list of the components is held to the classes."""

import contextlib
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nnet import ConfigError, components
from nnet.components import component_types
from nnet.components.catalog import BUILT_IN
from nnet.components.fields import config_keys_of
from nnet.components.options import REQUIRED
from nnet.formats.text.config import ConfigLine

ROOT = Path(__file__).parents[2]
TYPES = {name: kind for name, kind in component_types().items() if kind.__module__.startswith("nnet.")}


def test_the_catalog_has_every_class_of_every_family():
    sources = (path.read_text() for path in (ROOT / "nnet/components/families").glob("*.py"))
    defined = {name for source in sources for name in re.findall(r"^class (\w+Component)\(", source, re.M)}
    assert defined == set(BUILT_IN) == set(TYPES)


def test_a_family_is_loaded_only_when_it_is_used():
    script = (
        "import sys; from nnet.components import TanhComponent; print([m for m in sys.modules if 'families.' in m])"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT)
    assert printed.stdout.strip() == "['nnet.components.families.activation']"


def test_help_lists_the_keys_with_their_defaults():
    text = pydoc.render_doc(components.AffineComponent)
    for line in ("input-dim +required", "param-stddev +by default 1 / sqrt", "bias-stddev=1\n", "learning-rate=0.001"):
        assert re.search(line, text)


@pytest.mark.parametrize("name", TYPES)
def test_the_keys_that_it_reads_are_those_that_it_declares(name, monkeypatch):
    asked, contains = set(), ConfigLine.__contains__

    def spy(line, key):
        if not line.text:  # and so not the line of a composite's child
            asked.add(re.sub(r"component\d+", "component1", key))
        return contains(line, key)

    monkeypatch.setattr(ConfigLine, "__contains__", spy)
    kind, declared = TYPES[name], [key.name for key in config_keys_of(TYPES[name])]
    for seed in range(10):
        config = kind.random_config(np.random.default_rng(seed))
        kind(**config)
        for key in {"offsets", "sizes"} & set(config):  # which have an alternative
            with contextlib.suppress(ConfigError):
                kind(**{other: value for other, value in config.items() if other != key}, time_offsets=0)
    assert sorted(asked) == sorted(declared)


@pytest.mark.parametrize("name", TYPES)
def test_a_listed_default_is_the_one_that_it_uses(name):
    kind = TYPES[name]
    config = kind.random_config(np.random.default_rng(0))
    defaults = {key.name.replace("-", "_"): key.default for key in config_keys_of(kind)}
    spelt_out = {key: value for key, value in defaults.items() if value is not REQUIRED and not callable(value)}
    config = {key: value for key, value in config.items() if key not in spelt_out}
    try:
        plain = kind(rng=0, **config)
    except ConfigError:  # the drawn dims need another value of some key
        config = kind.random_config(np.random.default_rng(0))
        plain = kind(rng=0, **config)
    assert kind(rng=0, **spelt_out | config).to_bytes() == plain.to_bytes()
