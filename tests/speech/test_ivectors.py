"""Online i-vectors, from a small extractor that Kaldi trained."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.speech_cases import IVECTORS, assert_tables_agree

import nnet
from nnet.speech import read_folder
from nnet.speech.ivectors.estimation import Statistics
from nnet.speech.ivectors.online import IvectorStream, Speaker, extract_ivectors

TABLES = "ark:spk2utt", "ark:feats.ark"


@pytest.mark.parametrize("name", IVECTORS)
def test_ivectors_are_kaldis(name, results, cli, tmp_path):
    cli("ivectors", "--config=extractor.conf", *IVECTORS[name].split(), *TABLES, f"ark:{tmp_path}/out")
    assert_tables_agree(tmp_path / "out", f"iv-{name}.ark", 1e-2)


def test_text_models_and_a_conf_from_another_machine(work, cli):
    flags = "--config=online/conf/ivector_extractor.conf", "--ivector-extractor=text.ie", "--diag-ubm=text.dubm"
    cli("ivectors", *flags, *TABLES, "ark:out")
    got, want = (dict(nnet.read_table(f"ark:{name}"))["ann-3"] for name in ("out", "iv-plain.ark"))
    np.testing.assert_allclose(got, want, atol=2e-3)


@pytest.fixture(scope="module")
def utterance(stored_speech):
    extractor = read_folder(stored_speech / "online").front_end.extractor
    feats = dict(nnet.read_table(stored_speech / "feats.ark"))["ann-2"]
    return extractor, feats, extract_ivectors(extractor, feats)


@given(st.lists(st.integers(0, 1228), max_size=10).map(sorted), st.sets(st.integers(0, 122), min_size=1).map(sorted))
def test_neither_the_pieces_nor_the_rows_asked_for_matter(utterance, cuts, rows):
    extractor, feats, want = utterance
    stream, frames, got = IvectorStream(extractor), 10 * np.array(rows), []
    pieces = np.split(feats, cuts)
    for number, piece in enumerate(pieces, 1):
        stream.push(piece, last=number == len(pieces))
        got += list(stream.estimate(frames[frames < stream.num_frames][len(got) :]))
    np.testing.assert_allclose(got, want[rows], atol=2e-3)


def test_an_utterance_without_features_is_counted(work, cli):
    Path("spk2utt").write_text("ann ann-1 absent\n")
    log = cli("ivectors", "--config=extractor.conf", *TABLES, "ark:out").err
    assert "no features for 'absent'" in log and "Done 1 utterances, failed for 1" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--diag-ubm=x --lda-matrix=y", "the extractor lacks y, x"),
        ("--diag-ubm=text.ie", "text.ie"),
        ("--ivector-extractor=text.dubm", "text.dubm"),
        ("--ivector-extractor=cut.ie", "truncated"),
        ("--global-cmvn-stats=online/ivector_extractor/final.mat", "expected CMVN statistics"),
        ("--splice-config=online/conf/online_cmvn.conf", "9 spliced frames of 10 features are 90 numbers"),
        ("--splice-config=online/conf/mfcc.conf", "mfcc.conf:1: unknown option --sample-frequency"),
        ("--ivector-period=0", "--ivector-period=0: expected at least 1"),
    ],
)
def test_bad_extractors(flags, message, work, cli):
    Path("cut.ie").write_bytes(Path("online/ivector_extractor/final.ie").read_bytes()[:-200])
    log = cli("ivectors", "--config=extractor.conf", *flags.split(), *TABLES, "ark:out", status=1).err
    assert message in log and log.count("\n") == 1


@pytest.mark.parametrize("rows", [range(20), [1, 2, 7, 19]])
def test_the_start_of_a_known_speaker_is_kaldis_few_steps(rows, utterance):
    """With uneven statistics, 15 steps from the prior's mean stop far from the solution, and so must we."""
    extractor, feats, _ = utterance
    scales, wanted = np.geomspace(1e2, 1e7, extractor.dim), np.ones(extractor.dim)
    linear = scales * wanted
    linear[0] += scales[0] * extractor.projections.prior_offset
    stats = Statistics(np.diag(scales)[np.tril_indices(extractor.dim)], linear, np.array(50.0))
    exact, stream = (IvectorStream(extractor, Speaker(stats)) for _ in range(2))
    exact.push(feats[:12])
    stream.push(feats)
    got = stream.estimate(10 * np.array(rows))
    assert abs(exact.latest() - wanted).max() < 0.1
    assert abs(got[0] - wanted).max() > 0.5


def test_a_speaker_of_another_model_is_refused(utterance):
    extractor, feats, _ = utterance
    with pytest.raises(nnet.ConfigError, match="of another model"):
        extract_ivectors(extractor, feats, Speaker(Statistics(np.zeros(3), np.zeros(2), np.zeros(()))))
