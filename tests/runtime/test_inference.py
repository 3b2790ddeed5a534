"""`compute`, `compute_all` and `embed` as Python callers use them."""

from operator import length_hint
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nnet
from nnet import ConfigError, Network
from nnet.indexes import frames
from nnet.runtime.inference import utterances as inference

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
        ({"frame_subsampling_factor": 2.5}, "--frame-subsampling-factor=2.5: expected an integer"),
        ({"frames_per_chunk": "many"}, "--frames-per-chunk=many: expected"),
        ({"acoustic_scale": None}, "--acoustic-scale=None: expected a number"),
        ({"extra_left_context": -1}, "--extra-left-context=-1: expected at least 0"),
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


def test_a_network_whose_first_output_reads_only_a_few_frames_gives_no_embedding():
    network = Network.from_config(ONE_LAYER.format("Offset(input, 1)"), rng=0)
    with pytest.raises(ConfigError, match=r"nothing in the network pools over time.*only 2 of 30 frames"):
        network.embed(FEATS, min_chunk_size=5)


def test_a_backward_recurrence_gives_an_embedding(caplog):
    network = Network.from_config(ONE_LAYER.format("IfDefined(Offset(affine, 1))"), rng=0)
    assert_allclose(network.embed(FEATS, min_chunk_size=5), network.compute(FEATS)[0], rtol=1e-5)
    assert not caplog.messages


SPLICED = """
input name=input dim=3
relu-layer name=first dim=6 input=Append(-2, 0, 1)
relu-layer name=second dim=6 input=Append(-3, 3)
output-layer name=output dim=4 include-log-softmax=false param-stddev=1
"""


def by_definition(network, feats, step):
    left, right = network.context()
    padded = np.pad(feats, ((left, right), (0, 0)), "edge")
    keys = {"input": frames(-left, len(feats) + right)}, {"output": frames(0, len(feats))}
    return (
        network.computation(*keys).forward({"input": network.device.matrix(padded)}).outputs["output"].numpy()[::step]
    )


@given(st.lists(st.integers(1, 60) | st.integers(90, 700), min_size=1, max_size=12), st.sampled_from([1, 3]))
def test_long_and_short_utterances_in_any_order(lengths, step):
    """The long ones are laid end to end, in chunks that are made small here."""
    network, rng = Network.from_config(SPLICED, "reference", rng=0), np.random.default_rng(0)
    utterances = [(str(number), rng.standard_normal((length, 3))) for number, length in enumerate(lengths)]
    with mock.patch.multiple(inference, CACHED_ROWS=200, _MANY_ROWS=300):
        outputs = list(nnet.compute_all(network, utterances, frame_subsampling_factor=step))
    assert [key for key, _ in outputs] == [key for key, _ in utterances]
    for (_, output), (_, feats) in zip(outputs, utterances):
        assert_allclose(output, by_definition(network, feats, step), atol=1e-9)


RECURRENT = """
input name=ivector dim=2
input name=input dim=3
relu-layer name=front dim=4 input=Append(-1, 0, 1, ReplaceIndex(ivector, t, 0))
fast-lstm-layer name=lstm cell-dim=3 delay={}
output-layer name=output dim=4 include-log-softmax=false param-stddev=1
"""


@settings(max_examples=30)
@given(
    config=st.sampled_from([SPLICED, ACOUSTIC, RECURRENT.format(-3), RECURRENT.format(3)]),
    lengths=st.lists(st.integers(1, 80), min_size=1, max_size=8),
    options=st.fixed_dictionaries(
        {
            "frame_subsampling_factor": st.sampled_from([1, 3]),
            "frames_per_chunk": st.sampled_from([7, 24]),
            "extra_left_context": st.sampled_from([0, 6]),
            "extra_left_context_initial": st.sampled_from([-1, 0]),
            "online_ivector_period": st.sampled_from([0, 10]),
        }
    ),
)
def test_a_gpus_batches_give_the_outputs_of_a_cpus(config, lengths, options):
    network, rng = Network.from_config(config, "reference", rng=0), np.random.default_rng(0)
    utterances = []
    for number, length in enumerate(lengths):
        ivector = rng.standard_normal((length // 10 + 1, 2) if options["online_ivector_period"] else 2)
        utterances.append((str(number), rng.standard_normal((length, 3)), None if config is SPLICED else ivector))
    wanted = list(nnet.compute_all(network, utterances, **options))
    with (
        mock.patch.multiple(inference, CACHED_ROWS=40, _MANY_ROWS=60),
        mock.patch.object(network.device, "batch_factor", 2),
    ):
        outputs = list(nnet.compute_all(network, utterances, **options))
    assert [key for key, _ in outputs] == [key for key, _ in wanted]
    assert_allclose(np.vstack([y for _, y in outputs]), np.vstack([y for _, y in wanted]), atol=1e-9)


@pytest.mark.parametrize("page_locked", [False, True])
def test_a_gpu_replays_one_shape_and_runs_ahead_of_the_caller(device, monkeypatch, page_locked):
    monkeypatch.setattr(device, "batch_factor", 2)
    monkeypatch.setattr(inference, "_MANY_ROWS", 100)  # so a batch has 9 chunks
    network, rng = Network.from_config(RECURRENT.format(-1), device, rng=0), np.random.default_rng(0)
    utterances = [(str(k), rng.standard_normal((41 + k, 3)), rng.standard_normal(2)) for k in range(18)]
    unread = iter(utterances)
    outputs = nnet.compute_all(network, unread, frames_per_chunk=20, page_locked=page_locked)
    first = next(outputs)
    assert length_hint(unread) == len(utterances) - 6  # two batches have started
    results = [first, *outputs]
    assert page_locked or all(output.flags.owndata for _, output in results)
    assert network.runner().replays.replays == 3  # of 6 batches: two plain runs, and the recorded one, come first
    judge = network.copy("reference")
    for (_, output), (_, feats, ivector) in zip(results, utterances, strict=True):
        assert_allclose(output, judge.compute(feats, ivector, frames_per_chunk=20), atol=1e-4)


def test_one_recording_serves_all_long_utterances(device):
    network, rng = Network.from_config(SPLICED, device, rng=0), np.random.default_rng(0)
    lengths = rng.integers(300, 1300, 30 * device.batch_factor + 10)
    utterances = [(str(number), rng.standard_normal((length, 3))) for number, length in enumerate(lengths)]
    outputs = dict(nnet.compute_all(network, utterances))
    assert network.runner().replays.replays >= 6
    for key, feats in utterances[-5:]:
        assert_allclose(outputs[key], by_definition(network, feats, 1), atol=1e-4)


def test_the_utterances_before_a_bad_one_get_their_outputs():
    network = Network.from_config(SPLICED, rng=0)
    outputs = nnet.compute_all(network, [("long", np.ones((700, 3))), ("short", FEATS), ("bad", FEATS[:, :2])])
    assert [next(outputs)[0], next(outputs)[0]] == ["long", "short"]
    with pytest.raises(ConfigError, match="key 'bad'"):
        next(outputs)


def test_an_edit_between_outputs_leaves_the_running_job_alone():
    network = Network.from_config(SPLICED, rng=0)
    utterances = [(str(number), np.random.default_rng(number).standard_normal((1500, 3))) for number in range(4)]
    wanted, outputs = dict(nnet.compute_all(network, utterances)), nnet.compute_all(network, utterances)
    next(outputs)
    network.add_config("output-node name=output input=Sum(output.affine, IfDefined(Offset(output.affine, -1)))")
    for key, output in outputs:
        assert_array_equal(output, wanted[key])


def test_too_few_online_ivectors_cost_only_their_own_utterance():
    network = Network.from_config(ACOUSTIC, rng=0)
    utterances = [("good", FEATS, np.ones((3, 2))), ("bad", np.ones((300, 3)), np.ones((3, 2)))]
    outputs = nnet.compute_all(network, utterances, online_ivector_period=10)
    assert next(outputs)[0] == "good"
    with pytest.raises(ConfigError, match="do not cover 300 frames"):
        next(outputs)


def test_chunks_wait_to_fill_a_batch(monkeypatch):
    monkeypatch.setattr(inference, "CACHED_ROWS", 5 * 12)
    monkeypatch.setattr(inference, "_MANY_ROWS", 200)
    network, rng = Network.from_config(ACOUSTIC, rng=0), np.random.default_rng(0)
    utterances = [(str(n), rng.random((n, 3)), rng.random((6, 2))) for n in rng.permutation(range(20, 55))]
    options, runner = {"frames_per_chunk": 10, "online_ivector_period": 10}, network.runner()
    with mock.patch.object(runner, "computation", wraps=runner.computation) as batches:
        outputs = list(nnet.compute_all(network, utterances, **options))
    sequences = [call.args[2] for call in batches.call_args_list]
    assert np.mean(np.array(sequences) >= 5) > 0.9 and sum(sequences) == sum(-(-n // 10) for n in range(20, 55))
    for (key, got), (wanted_key, feats, ivectors) in zip(outputs, utterances, strict=True):
        assert key == wanted_key
        assert_allclose(got, network.compute(feats, ivectors, **options), atol=1e-5)


@given(st.integers(1, 80), st.sampled_from([0, 10]))
@settings(max_examples=15)
def test_an_i_vector_that_is_multiplied_once_gives_the_same_outputs_for_less_work(length, period):
    network, rng = Network.from_config(ACOUSTIC, "reference", rng=0), np.random.default_rng(length)
    feats, ivector = rng.standard_normal((length, 3)), rng.standard_normal((length, 2) if period else 2)

    def output_and_work():
        before = network.device.flops
        return network.copy().compute(feats, ivector, online_ivector_period=period), network.device.flops - before

    once, less = output_and_work()
    with mock.patch("nnet.runtime.planning.links.ColumnBlock.repeats_rows", return_value=False):
        in_every_row, more = output_and_work()
    assert_allclose(once, in_every_row, atol=1e-12)
    assert less < more if length >= 8 else less == more
