"""The front end in other threads gives what it gives in the caller's."""

import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnet
from nnet.speech import Audio, Recording, read_folder
from nnet.speech.folders.ahead import all_pieces


class Piece(NamedTuple):
    key: str
    sample: float
    pieces_of_speaker: int
    is_last: bool


class Plan(NamedTuple):
    pieces: int
    fails: bool
    speaker: int  # 0 for none
    is_command: bool


def events(plans, threads):
    """Each piece, failure and error in turn, for a list that refills one array and ends in a bad line."""
    seen, caller = [], threading.current_thread()

    def utterances():
        samples, speakers = np.zeros(1), [None, SimpleNamespace(pieces=0), SimpleNamespace(pieces=0)]
        for number, plan in enumerate(plans):
            samples[0] = number
            utterance = Recording(str(number), "true |") if plan.is_command else Audio(samples, 8000, str(number))
            yield utterance, speakers[plan.speaker]
        raise nnet.FormatError("a bad line")

    def pieces_of(utterance, speaker):
        plan, speaker = plans[int(utterance.key)], speaker or SimpleNamespace(pieces=0)
        assert not plan.is_command or threading.current_thread() is caller
        for left in reversed(range(plan.pieces)):
            if plan.fails and not left:
                raise nnet.ConfigError(utterance.key)
            speaker.pieces += 1
            yield Piece(utterance.key, 0 if plan.is_command else utterance.samples[0], speaker.pieces, not left)

    with pytest.raises(nnet.FormatError, match="a bad line"):
        device = SimpleNamespace(threads=threads)
        for piece in all_pieces(utterances(), pieces_of, lambda error: seen.append(str(error)), device):
            seen.append(piece)
    return seen


rarely = st.integers(0, 7).map(lambda number: number == 7)


@given(st.lists(st.builds(Plan, st.integers(1, 3), rarely, st.integers(0, 2), rarely), max_size=50))
def test_threads_change_neither_pieces_nor_their_order(plans):
    assert events(plans, threads=8) == events(plans, threads=1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nnet-front-end")]


def test_threads_change_no_output(stored_speech, monkeypatch):
    monkeypatch.setattr("nnet.speech.folders.pieces.PIECE_FRAMES", 1)
    folder, rng = read_folder(stored_speech / "online"), np.random.default_rng(0)
    lengths = [0.5, 20, 1, 0.3, 2]
    sounds = [Audio(rng.normal(0, 900, int(8000 * each)), 8000, str(each)) for each in lengths]
    utt2spk, outputs = {sound.key: "ab"[number % 2] for number, sound in enumerate(sounds)}, []
    for threads in (1, 3):
        monkeypatch.setattr(folder.network.device, "threads", threads)
        outputs.append(np.concatenate([rows for _, rows in folder.compute_all(sounds, utt2spk)]))
    np.testing.assert_array_equal(*outputs)
