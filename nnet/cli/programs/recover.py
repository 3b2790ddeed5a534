"""Write the lexicon and tree that a chain model's decoding graph holds, and a den.fst, for use in Kaldi's recipes.

nnet-recover vosk-model-small-en-us exp/recovered
"""

from __future__ import annotations

from nnet.cli.parsing.corpus_flags import MODEL_HELP
from nnet.cli.parsing.flags import Flags
from nnet.words.lexicon.recovered_files import recover


def main(argv: list[str]) -> None:
    flags = Flags("nnet-recover", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("dir", "gets lexicon.txt, phones.txt, optional_silence.int, tree and den.fst")
    args = flags.parse(argv)
    recover(args.model_dir, args.dir)
