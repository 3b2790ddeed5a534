"""`nnet.align`, which is what nnet-align does."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.corpora.problems import Problems, listed
from nnet.devices import Device
from nnet.errors import ConfigError
from nnet.formats.io.files import check_writable, open_output
from nnet.formats.io.jobs import job, require_distinct
from nnet.formats.io.stream import encode
from nnet.words.alignment.aligner import Aligner
from nnet.words.alignment.alignment import Alignment
from nnet.words.alignment.fit import mismatch, suspects
from nnet.words.matched_corpus import open_corpus
from nnet.words.options import AlignOptions
from nnet.words.timed.writers import TimedOutput, ctm_line

if TYPE_CHECKING:
    from nnet.keywords import AlignKeywords

log = logging.getLogger("nnet")


@job()
def align(
    model_dir: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    *,
    device: str | Device = "cpu",
    **options: Unpack[AlignKeywords],
) -> list[Alignment]:
    """Find when each word of the transcripts is spoken. It is an error if no word is found at all.

    Args:
        model_dir: a chain model's folder, with its decoding graph.
        data: recordings with transcripts, in any layout that nnet-finetune reads.
        out: a file to write, whose suffix is .ctm, .TextGrid, .json, .srt or .vtt.
        device: where the network computes.
        **options: nnet-align's flags, with underscores.
    """
    settings = AlignOptions.from_keywords(options)
    require_distinct(out, settings.phones, settings.scores)
    with open_corpus(Path(model_dir), Path(data), Problems(), settings, device) as corpus:
        output = TimedOutput(out, [each.recording for each in corpus.utterances], ".ctm") if out else None
        for path in filter(None, (settings.phones, settings.scores)):
            check_writable(path)
        corpus.pronounce()
        corpus.warn_of_unknown_words()
        corpus.warn_of_untranscribed()
        alignments = list(Aligner(corpus).align_all(corpus.utterances))
    pairs = (pair for each, given in zip(alignments, corpus.utterances) for pair in zip(each.words, given.words))
    if not any(timed.start is not None and word.spelling for timed, word in pairs):
        cause = "the model lacks the words, the text is of other audio or too long for it, or the speech is too unclear"
        raise ConfigError(f"{data}: no word could be aligned: {cause}")
    if output:
        output.write(alignments)
    if settings.phones:
        _write_lines(settings.phones, [ctm_line(each.key, phone) for each in alignments for phone in each.phones])
    if settings.scores:
        _write_lines(settings.scores, [f"{each.key} {each.score:.3f}\n" for each in alignments])
    _report(alignments)
    if reason := mismatch(alignments):
        raise ConfigError(f"{data}: {reason}")
    return alignments


def _write_lines(path: Path, lines: list[str]) -> None:
    with open_output(path) as file:
        file.writelines(map(encode, lines))


def _report(alignments: Sequence[Alignment]) -> None:
    words, unspoken = sum(len(each.words) for each in alignments), sum(len(each.unspoken) for each in alignments)
    log.info("aligned %d of %d words, in %d utterances", words - unspoken, words, len(alignments))
    if unspoken:
        places = (
            f"{each.key} ({len(each.unspoken)}, from {each.unspoken[0].text[:20]})"
            for each in alignments
            if each.unspoken
        )
        log.warning("%d words were not found in the audio, and have no times: %s", unspoken, listed(places))
    if unwritten := [(each.key, span) for each in alignments for span in each.unwritten]:
        seconds = sum(span.end - span.start for _, span in unwritten)
        places = (f"{key} {span.start:.1f}-{span.end:.1f} s" for key, span in unwritten)
        log.warning("%.1f s of speech are not in the transcripts: %s", seconds, listed(places))
    if doubtful := suspects(alignments):
        log.warning("%d transcripts fit their audio badly: %s", len(doubtful), listed(doubtful))
