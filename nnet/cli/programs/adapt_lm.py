"""Teach a model the words and phrases of a text, and write a new folder that Vosk loads.

nnet-adapt-lm vosk-model-small-en-us jargon.txt adapted
nnet-adapt-lm --lexicon=names.txt tuned minutes.txt adapted

The model needs HCLr.fst and Gr.fst, as Vosk's small models have. The new folder holds the text's words and n-grams.
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords, to_path
from nnet.finetuning.language_model import adapt_lm
from nnet.words.adapting.options import AdaptLmOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-adapt-lm", __doc__)
    flags.argument("model-dir", "a chain model's folder, with HCLr.fst and Gr.fst")
    flags.argument("text", "a file with a sentence, a phrase or a word on each line")
    flags.argument("out-dir", "the new model folder")
    flags.option("lexicon", None, "on each line a new word, and then words of the model that sound like it", to_path)
    flags.options(AdaptLmOptions)
    args = flags.parse(argv)
    adapt_lm(args.model_dir, args.text, args.out_dir, lexicon=args.lexicon, **keywords(args, AdaptLmOptions))
