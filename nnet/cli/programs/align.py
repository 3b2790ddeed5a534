"""Find when each word of the transcripts is spoken. The text may lack some speech, and have words that are not spoken.

nnet-align vosk-model-small-en-us data/train > words.ctm
nnet-align vosk-model-small-en-us talk.mp3 talk.srt

The output's suffix chooses its format: .ctm, .TextGrid, .json, .srt or .vtt. The log names what is left unaligned.
"""

from __future__ import annotations

from nnet.cli.parsing.corpus_flags import DATA_HELP, MODEL_HELP
from nnet.cli.parsing.device_flags import add_device_options, open_device
from nnet.cli.parsing.flags import Flags, keywords
from nnet.errors import ConfigError
from nnet.words.alignment.align import align
from nnet.words.options import AlignOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-align", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("data", DATA_HELP)
    flags.argument("out", "for the words (default: CTM on standard output)", "?")
    flags.options(AlignOptions)
    add_device_options(flags)
    args = flags.parse(argv)
    if args.profile:
        raise ConfigError("--profile is for nnet-train and nnet-compute")
    align(args.model_dir, args.data, args.out or "-", device=open_device(args), **keywords(args, AlignOptions))
