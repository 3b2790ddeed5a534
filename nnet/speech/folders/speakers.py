"""Handing each utterance the state of its speaker."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from nnet.errors import ConfigError
from nnet.speech.audio.reading import Utterance
from nnet.speech.features.cmvn import statistics_of
from nnet.speech.folders.front_end import FrontEnd
from nnet.speech.ivectors.online import Speaker


def with_speakers(
    utterances: Iterable[Utterance], utt2spk: Mapping[str, str] | None, front_end: FrontEnd | None = None
) -> Iterator[tuple[Utterance, Speaker | None]]:
    """Each utterance with its speaker's state, which is kept only until that speaker's last utterance."""
    remaining = Counter((utt2spk or {}).values())
    speakers: dict[str, Speaker] = defaultdict(Speaker)
    if utt2spk and front_end and front_end.needs_whole_utterances:
        utterances = list(utterances)
        for utterance in utterances:
            if utterance.key in utt2spk:
                _count_for_cmvn(front_end, utterance, speakers[utt2spk[utterance.key]])
    for utterance in utterances:
        if utt2spk is None or utterance.key not in utt2spk:
            if utt2spk is not None:
                logging.getLogger("nnet").warning("utt2spk lacks '%s', so it is a speaker of its own", utterance.key)
            yield utterance, None
            continue
        name = utt2spk[utterance.key]
        yield utterance, speakers[name]
        remaining[name] -= 1
        if not remaining[name]:
            del speakers[name]


def _count_for_cmvn(front_end: FrontEnd, utterance: Utterance, speaker: Speaker) -> None:
    """As compute-cmvn-stats does, before any utterance is normalised."""
    with suppress(ConfigError):  # the utterance fails again when it is computed, and is reported then
        stats = statistics_of(front_end.features.compute(utterance))
        speaker.input_cmvn = stats if speaker.input_cmvn is None else speaker.input_cmvn + stats
        speaker.input_cmvn_is_complete = True
