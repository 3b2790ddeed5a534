"""Print when each word of the transcripts is spoken, as CTM: utterance, channel, start, duration and word.

nnet-align vosk-model-small-en-us data/train > words.ctm
nnet-align --phones=phones.ctm --scores=scores.txt tuned train.csv words.ctm

Transcripts that do not fit their audio are named at the end.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack

from nnet.cli.parsing.corpus_flags import DATA_HELP, MODEL_HELP, add_corpus_options, corpus_keywords
from nnet.cli.parsing.device_flags import add_device_options, open_device
from nnet.cli.parsing.flags import Flags, to_path
from nnet.corpora.problems import listed
from nnet.errors import ConfigError
from nnet.formats.io.files import open_output
from nnet.formats.io.stream import encode
from nnet.words.alignment.aligner import Span, align, suspects

log = logging.getLogger("nnet")


def main(argv: list[str]) -> None:
    flags = Flags("nnet-align", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("data", DATA_HELP)
    flags.argument("ctm", "for the words (default: standard output)", "?")
    flags.option("phones", None, "write the phones to this file, as CTM", to_path)
    flags.option("scores", None, "write each utterance's score to this file; far below 0 is a bad fit", to_path)
    add_corpus_options(flags)
    add_device_options(flags)
    args = flags.parse(argv)
    if args.profile:
        raise ConfigError("--profile is for nnet-train and nnet-compute")

    scores = {}
    with ExitStack() as stack:
        words_file = stack.enter_context(open_output(args.ctm or "-"))
        phones_file = args.phones and stack.enter_context(open_output(args.phones))
        scores_file = args.scores and stack.enter_context(open_output(args.scores))
        for alignment in align(args.model_dir, args.data, device=open_device(args), **corpus_keywords(args)):
            key = alignment.key
            scores[key] = alignment.score
            if not alignment.phones:
                log.warning("'%s' cannot be aligned: it is too short for its transcript", key)
            words_file.write(_ctm(key, alignment.words))
            if phones_file:
                phones_file.write(_ctm(key, alignment.phones))
            if scores_file:
                scores_file.write(encode(f"{key} {alignment.score:.3f}\n"))
    log.info("aligned %d utterances", len(scores))
    if doubtful := suspects(scores):
        log.warning("%d transcripts fit their audio far worse than most: %s", len(doubtful), listed(doubtful))


def _ctm(key: str, spans: list[Span]) -> bytes:
    return encode("".join(f"{key} 1 {span.start:.2f} {span.end - span.start:.2f} {span.label}\n" for span in spans))
