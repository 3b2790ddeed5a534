"""Components take numpy's scalars as they take Python's, and print what Kaldi prints."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnet
from nnet import components as c
from nnet.components.catalog import BUILT_IN
from nnet.components.summary import showing_singular_values
from nnet.testing import check_component


@given(st.sampled_from(sorted(BUILT_IN)), st.integers(0, 1000))
def test_keywords_of_either_kind_give_the_same_component_and_it_pickles(name, seed):
    kind = getattr(c, name)
    drawn = {key: value for key, value in kind.random_config(np.random.default_rng(seed)).items() if value is not None}
    plain = kind(rng=seed, **{key: np.asarray(value).tolist() for key, value in drawn.items()})
    as_scalars = kind(rng=np.int64(seed), **{key: np.asarray(value)[()] for key, value in drawn.items()})
    as_arrays = kind(rng=seed, **{key: np.asarray(value) for key, value in drawn.items()})
    for twin in (as_scalars, as_arrays, pickle.loads(pickle.dumps(plain))):
        assert twin.to_bytes() == plain.to_bytes()


@pytest.mark.parametrize("kind", [c.BatchNormComponent, c.SigmoidComponent])
def test_a_float32_factor_does_not_round_a_count(kind):
    component = kind(dim=2)
    component.forward(np.eye(2), training=np.True_, rng=np.int32(0))
    component.count = 2.0**24 + 1
    component.add(np.float32(1), component.copy())
    component.scale(np.float32(0.5))
    assert type(component.count) is float and component.count == 2.0**24 + 1


def test_the_driver_takes_a_numpy_seed():
    assert check_component(c.TanhComponent, seed=np.int64(3), draw=np.int32(1)) == []


def test_singular_values_are_given_on_request():
    layer = c.LinearComponent(matrix=[[0, 3, 0], [2, 0, 0]])
    with showing_singular_values():
        assert "params-singular-values=[ 3.0 2.0 ]" in layer.info()
    assert "singular" not in layer.info()


def test_singular_values_stand_where_kaldis_do(kaldi, tmp_path):
    inner = "type=AffineComponent input-dim=3 output-dim=3"
    lines = [
        f"type={name}Component input-dim=3 output-dim=3" for name in ("NaturalGradientAffine", "Linear", "FixedAffine")
    ]
    lines += [inner, "type=TdnnComponent input-dim=3 output-dim=3 time-offsets=0,1"]
    lines.append(f"type=CompositeComponent num-components=1 component1='{inner}'")
    config = "".join(f"component name=c{number} {line}\n" for number, line in enumerate(lines))
    network = nnet.Network.from_config(
        f"input-node name=input dim=3\n{config}output-node name=output input=input", rng=0
    )
    network.write(tmp_path / "a.raw")
    printed = kaldi("nnet3-info", "--verbose=2", tmp_path / "a.raw", text=True).stdout
    with showing_singular_values():
        ours = [component.info() for component in network.components.values()]
    assert ours == re.findall(r"^component name=\w+ type=(.*)$", printed, re.M)
