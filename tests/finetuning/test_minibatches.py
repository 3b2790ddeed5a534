"""The training data of a run: its perturbations, its order, and the objective on general audio."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.finetuning import MODEL
from support.toy_language import write_corpus

from nnet.corpora.problems import Problems
from nnet.finetuning.examples import general_chunks
from nnet.finetuning.minibatches import UtteranceSource
from nnet.finetuning.objective import GENERAL, FinetuneObjective, make_denominator
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.perturbation import with_pauses
from nnet.training.step.evaluation import forward
from nnet.words.matched_corpus import open_corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_corpus(folder, 20, seed=1)
    with open_corpus(MODEL, folder, Problems(), FinetuneOptions()) as corpus:
        corpus.pronounce()
        yield corpus


def source_of(corpus, transcribed, general):
    chunks = general_chunks(corpus.corpus.entries[-general:])
    return UtteranceSource(
        corpus, corpus.utterances[:transcribed], chunks, None, FinetuneOptions(minibatch_frames=90), True
    )


def keys(batches):
    return [utterance.key for batch in batches for utterance in batch.utterances]


@given(st.integers(0, 2000), st.floats(0, 0.5), st.integers(0, 1000))
def test_pauses_leave_the_speech_whole_and_are_quieter_than_it(count, seconds, seed):
    rng = np.random.default_rng(seed)
    speech = np.float32(10_000 + rng.normal(0, 100, count))
    longer = with_pauses(speech, 8000, seconds, rng)
    assert len(longer) == count + round(8000 * seconds)
    assert np.array_equal(longer[longer > 1000], speech)


@given(st.integers(1, 12), st.integers(1, 8))
def test_every_epoch_has_all_transcripts_and_all_general_audio_comes_in_turn(corpus, transcribed, general):
    source = source_of(corpus, transcribed, general)
    epochs = [source.epoch(number) for number in range(8)]
    for epoch in epochs:
        assert len(epoch) == len(epochs[0]) == 2 * len(epoch[1::2])
        assert sorted(keys(epoch[::2])) == [each.key for each in corpus.utterances[:transcribed]]
    rehearsed = [key for epoch in epochs for key in keys(epoch[1::2])]
    assert sorted(rehearsed[:general]) == [each.key for each in corpus.utterances[-general:]]


def test_suspects_are_left_out_from_their_epoch_on(corpus):
    source = source_of(corpus, 12, 1)
    suspects = {each.key for each in corpus.utterances[:5]}
    source.exclude(suspects, from_epoch=1)
    assert set(keys(source.epoch(0))) - set(keys(source.epoch(1))) == suspects
    assert len(source.epoch(0)) == len(source.epoch(1))


def test_the_general_objective_peaks_at_the_original_and_has_its_derivative(corpus):
    network, source = corpus.folder.network, source_of(corpus, 4, 8)
    graph, _ = make_denominator("mixed", corpus.language, corpus.utterances)
    objective, minibatch = (
        FinetuneObjective(graph, graph, network, FinetuneOptions()),
        source.minibatch(source.epoch(0)[1]),
    )
    original = forward(network, minibatch, objective.frames(minibatch.supervision)).outputs["output"].numpy()

    def at(outputs):
        terms, derivatives = objective({"output": network.device.matrix(outputs)}, minibatch.supervision)
        return terms[GENERAL].value.numpy().item(), derivatives["output"].numpy()

    assert at(original)[0] == pytest.approx(0, abs=1e-3) and not at(original)[1].any()
    moved = original + np.random.default_rng(0).normal(0, 2, original.shape).astype(np.float32)
    value, derivative = at(moved)
    slope = (at(moved + 0.05 * derivative)[0] - at(moved - 0.05 * derivative)[0]) / 0.1
    assert value < -1 and slope == pytest.approx((derivative**2).sum(), rel=0.02)
