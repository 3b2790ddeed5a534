"""Print the word error rate of a model folder on transcribed audio. Vosk decodes, so this needs the vosk extra.

nnet-score vosk-model-small-en-us data/test
nnet-score --grammar=commands.txt --hypotheses=heard.txt tuned test.csv
"""

from __future__ import annotations

import logging

from nnet.cli.parsing.corpus_flags import DATA_HELP, GRAMMAR_HELP, MODEL_HELP, add_corpus_options, corpus_keywords
from nnet.cli.parsing.flags import Flags, to_path
from nnet.formats.io.files import check_writable, open_output
from nnet.formats.io.stream import encode
from nnet.words.recognition.scoring import score


def main(argv: list[str]) -> None:
    flags = Flags("nnet-score", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("data", DATA_HELP)
    flags.option("grammar", None, GRAMMAR_HELP, to_path)
    flags.option("hypotheses", None, "write each utterance's key, and the words that were heard, to this file", to_path)
    add_corpus_options(flags)
    args = flags.parse(argv)

    if args.hypotheses:
        check_writable(args.hypotheses)
    heard: dict[str, str] = {}
    errors = score(args.model_dir, args.data, grammar=args.grammar, hypotheses=heard, **corpus_keywords(args))
    if args.hypotheses:
        with open_output(args.hypotheses) as file:
            file.writelines(encode(f"{key} {words}\n") for key, words in heard.items())
    print(f"word error rate {errors}")
    if errors.is_silent:
        logging.getLogger("nnet").warning("the model hears almost nothing but silence in this audio")
