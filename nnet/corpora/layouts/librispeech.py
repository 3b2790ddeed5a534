"""Lines of an utterance's id and its text, where the id is an audio file's name without the suffix.

That is how LibriSpeech, MLS, AISHELL, VoxForge and OpenSLR's crowdsourced corpora list theirs. Festvox voices such as
CMU ARCTIC put brackets and quotation marks around the same: `( id "text" )`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.source import GivenUtterance, Source
from nnet.speech.audio.recordings import word_lines

_NAME = re.compile(
    r"(.*\.)?trans\.txt|transcripts\.txt|aishell_transcript.*\.txt|PROMPTS|line_index.*\.tsv|txt\.done\.data"
)


def listings(source: Source) -> list[Path]:
    return [path for path in source.files if _NAME.fullmatch(path.name)]


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    for place, words in word_lines(listing):
        if len(words) > 2 and (words[0], words[-1]) == ("(", ")"):
            words = [word.strip('"') for word in words[1:-1]]
        with source.problems.noted("row"):
            audio = source.find_audio(words[0], listing, place)
            yield GivenUtterance(source.recording(audio, place), " ".join(words[1:]), str(audio.parent))
