import random
import re
from pathlib import Path

import pytest

from nnet.errors import ConfigError
from nnet.formats.text.config import parse_config
from nnet.xconfig import expand, is_xconfig

DATA = Path(__file__).parents[1] / "data" / "xconfig"
CONV = "conv-layer name=a height-in=4 num-filters-out=2 height-offsets=0"


@pytest.mark.parametrize(
    "text, cause",
    [
        (
            "relu-batchnrom-layer name=a",
            "unknown layer type 'relu-batchnrom-layer'; did you mean 'relu-batchnorm-layer'",
        ),
        ("lstm-layer name=a cel-dim=3", "no option 'cel-dim'; did you mean 'cell-dim'"),
        ("relu-layer name=a input=inptu", "unknown input 'inptu'; did you mean 'input'"),
        ("relu-layer name=a\nrelu-layer name=b input=a.afine", "did you mean 'a.affine'"),
        ("relu-layer name=a input=a", "'a' is read before it is defined"),
        ("relu-layer name=a input=[-2]", "needs an earlier layer"),
        ("relu-layer name=a input=input@x", "integer after the @"),
        ("relu-layer name=a input=input@999999", "expected an integer from"),
        ("relu-layer name=a input=Sum(0, Const(1, 3))", "different dimensions"),
        ("output-layer name=o dim=2\nrelu-layer name=a", "'o' is an output"),
        ("relu-layer dim=3", "needs a name="),
        ("relu-layer name=3a", "not a valid name"),
        ("relu-layer name=input", "already named 'input'"),
        ("relu-layer name=a\nno-op-component name=a.relu", "already makes the node 'a.relu'"),
        ("existing name=input dim=3", "has dimension 8, not 3"),
        ("relu-layer name=a dim=3 dim=4", "dim= is given 2 times"),
        ("relu-layer name=a dim=$dim", "dim=$dim: expected an integer"),
        ("relu-layer name=a target-rms=nan", "finite"),
        ("relu-layer name=a add-log-stddev=true", "final renorm"),
        ("relu-layer name=a ng-affine-options=oops", "expected key=value"),
        ("component name=a type=NoOpComponent dim=8", "plain config line"),
        ("output name=o objective-type=quadratc", "did you mean 'quadratic'"),
        ("tdnnf-layer name=a dim=8", "needs bottleneck-dim="),
        ("tdnnf-layer name=a dim=9 bottleneck-dim=2", "set bypass-scale=0"),
        ("lstm-layer name=a delay=0", "delay cannot be 0"),
        ("lstm-layer name=a decay-time=0", "longer than the delay"),
        ("lstmp-layer name=a cell-dim=8 recurrent-projection-dim=5", "more than cell-dim=8"),
        ("stats-layer name=a config=mean(-4:2:3:3)", "must divide"),
        ("stats-layer name=a config=median", "not of the form"),
        ("delta-layer name=a input=input@1", "single node"),
        ("dim-range-component name=a dim=4 dim-offset=5", "the input has 8 columns"),
        (f"{CONV} height-out=4 time-offsets=1,0", "increasing order"),
        (f"{CONV} height-out=5 time-offsets=0", "must be from 3 to 4"),
        ("res-block name=a height=3", "not a multiple of height=3"),
        ("relu-layer name=a dim=2000000000", "past the limit"),
        ("idct-layer name=a dim=10000000", "than the limit"),
        ("idct-layer name=a cepstral-lifter=1e-320", "cannot be undone"),
    ],
)
def test_errors_give_the_place_and_cause(text, cause):
    lines = parse_config("input name=input dim=8\n" + text, "net.xconfig")
    with pytest.raises(ConfigError, match=f"^{lines[-1].place}: .*{re.escape(cause)}"):
        expand(lines)


def test_a_stray_line_does_not_change_the_language():
    assert is_xconfig(parse_config("inptu name=a\nrelo-layer name=b", "x"))
    assert not is_xconfig(parse_config("input-node name=a\ncomponent name=b\noutput name=c", "x"))
    assert not is_xconfig([])


def test_a_descriptor_that_doubles_with_each_layer_is_refused():
    blocks = "".join(f"res-block name=b{n} height=1 bypass-source=input input=Sum(0,1)\n" for n in range(40))
    with pytest.raises(ConfigError, match="limit"):
        expand(parse_config("input name=input dim=1\n" + blocks, "x"))


def mutated(rng, lines):
    """One layer of a stored case with a few words changed, between an input and an output."""
    values = ["", "0", "-1", "1", "2", "-7", "2147483647", "1e38", "1e-320", ",", "'", '"a=1"', "[-1]", "@", "(", "é"]
    words = rng.choice(lines[1:]).split()
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words))
        key = words[at].partition("=")[0]
        words[at] = rng.choice([f"{key}={rng.choice(values)}"] * 3 + ["", words[at][:-1], rng.choice(words)])
    return f"input name=input dim={rng.choice([1, 8, 24, 16777216])}\n{' '.join(words)}\noutput name=last"


def test_mutated_layers_expand_or_are_refused_with_their_place():
    rng, refused = random.Random(0), 0
    files = [file.read_text().splitlines() for file in sorted(DATA.glob("*.xconfig"))]
    for _ in range(3000):
        try:
            expand(parse_config(mutated(rng, rng.choice(files)), "x"))
        except ConfigError as error:
            assert re.match(r"x:\d: ", str(error))
            refused += 1
    assert 100 < refused < 2900
