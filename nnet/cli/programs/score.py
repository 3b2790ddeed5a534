"""Print the word and character error rates of a model folder on transcribed audio. This needs the vosk extra.

nnet-score vosk-model-small-en-us data/test
nnet-score --grammar=commands.txt --hypotheses=decoded.txt tuned test.csv
"""

from __future__ import annotations

from nnet.cli.parsing.corpus_flags import DATA_HELP, MODEL_HELP
from nnet.cli.parsing.flags import Flags, keywords
from nnet.words.options import ScoreOptions
from nnet.words.recognition.scoring import score


def main(argv: list[str]) -> None:
    flags = Flags("nnet-score", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("data", DATA_HELP)
    flags.options(ScoreOptions)
    args = flags.parse(argv)
    result = score(args.model_dir, args.data, **keywords(args, ScoreOptions))
    print(f"word error rate {result}")
    print(f"character error rate {result.characters.described('characters')}")
