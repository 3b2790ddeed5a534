"""`compute`, `compute_all` and `embed` as Python callers use them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnet
from nnet import ConfigError, Network

ACOUSTIC = """
input name=ivector dim=2
input name=input dim=3
relu-layer name=hidden dim=6 input=Append(-1, 0, 1, ReplaceIndex(ivector, t, 0))
output-layer name=output dim=4 include-log-softmax=false param-stddev=1
"""
XVECTOR = """
input name=input dim=3
relu-layer name=frames dim=6 input=Append(-1, 0, 1)
stats-layer name=stats config=mean+stddev(0:1:1:1000)
output-layer name=output dim=4 include-log-softmax=false param-stddev=1
"""
ONE_LAYER = """
input-node name=input dim=3
component name=affine type=AffineComponent input-dim=6 output-dim=3
component-node name=affine component=affine input=Append(input, {})
output-node name=output input=affine
"""
FEATS = np.random.default_rng(0).standard_normal((30, 3))


@pytest.mark.parametrize("period", [0, 10])
def test_a_generator_may_refill_its_arrays(period):
    network, rng = Network.from_config(ACOUSTIC, rng=0), np.random.default_rng(1)
    ivector_shape = (3, 2) if period else (2,)
    utterances = [(str(k), rng.standard_normal((30, 3)), rng.standard_normal(ivector_shape)) for k in range(4)]

    def refilling():
        feats_buffer, ivector_buffer = np.empty((30, 3)), np.empty(ivector_shape)
        for key, feats, ivector in utterances:
            feats_buffer[:], ivector_buffer[:] = feats, ivector
            yield key, feats_buffer, ivector_buffer

    outputs = dict(nnet.compute_all(network, refilling(), online_ivector_period=period))
    for key, feats, ivector in utterances:
        assert_allclose(outputs[key], network.compute(feats, ivector, online_ivector_period=period), atol=1e-5)


@pytest.mark.parametrize("integer", [np.int64, np.int8, np.uint8, np.array])
def test_numpy_scalars_are_taken_as_pythons_are(integer):
    acoustic, xvector = Network.from_config(ACOUSTIC, rng=0), Network.from_config(XVECTOR, rng=0)
    counts = {"frame_subsampling_factor": 3, "frames_per_chunk": 120, "extra_left_context": 2}
    wanted = acoustic.compute(FEATS, [1, 2], acoustic_scale=0.5, apply_exp=True, **counts)
    counts = {name: integer(count) for name, count in counts.items()}
    assert_array_equal(
        acoustic.compute(FEATS, [1, 2], acoustic_scale=np.float16(0.5), apply_exp=np.True_, **counts), wanted
    )
    long = np.tile(FEATS, (10, 1))
    assert_array_equal(xvector.embed(long, integer(120), integer(70), np.False_), xvector.embed(long, 120, 70, False))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"frame_subsampling_factor": 2.5}, "frame-subsampling-factor must be a whole number, not 2.5"),
        ({"frames_per_chunk": "50"}, "frames-per-chunk must be a whole number, not '50'"),
        ({"acoustic_scale": None}, "acoustic-scale must be a number, not None"),
        ({"apply_exp": "false"}, "apply-exp must be True or False, not 'false'"),
    ],
)
def test_a_wrong_type_is_named(keywords, message):
    with pytest.raises(ConfigError, match=message):
        Network.from_config(ACOUSTIC, rng=0).compute(FEATS, [1, 2], **keywords)


@pytest.mark.parametrize("keywords", [{}, {"node": "stats-pooling-0-1000"}])
def test_padding_of_short_utterances_is_mentioned_once(caplog, keywords):
    network = Network.from_config(XVECTOR, rng=0)
    network.embed(FEATS, min_chunk_size=30, **keywords)
    assert not caplog.messages
    for length in (20, 10):
        network.embed(FEATS[:length], min_chunk_size=30, **keywords)
    (message,) = caplog.messages
    assert "20 frames is padded to min-chunk-size=30" in message


@pytest.mark.parametrize("config", [ACOUSTIC, ONE_LAYER.format("Offset(input, -1)")])
def test_an_acoustic_model_gives_no_embedding(config):
    with pytest.raises(ConfigError, match="nothing in the network pools over time"):
        Network.from_config(config, rng=0).embed(FEATS)


def test_a_network_with_no_left_context_gives_its_first_frame_as_in_kaldi_and_warns(caplog):
    network = Network.from_config(ONE_LAYER.format("Offset(input, 1)"), rng=0)
    assert_allclose(network.embed(FEATS, min_chunk_size=5), network.compute(FEATS)[0], atol=1e-6)
    assert caplog.messages == ["nothing in the network pools over time: an embedding comes from only 2 of 30 frames"]


def test_a_backward_recurrence_gives_an_embedding(caplog):
    network = Network.from_config(ONE_LAYER.format("IfDefined(Offset(affine, 1))"), rng=0)
    assert_allclose(network.embed(FEATS, min_chunk_size=5), network.compute(FEATS)[0], rtol=1e-5)
    assert not caplog.messages
