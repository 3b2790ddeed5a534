"""Extract one embedding for each utterance, from a network that pools over time.

nnet-xvector-compute --whiten vosk-model-spk/ recordings/ ark:xvectors.ark
nnet-xvector-compute --node=tdnn6.affine --min-chunk-size=25 final.raw scp:feats.scp ark:xvectors.ark
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import PrecisionOptions, add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords
from nnet.cli.parsing.folder_flags import FEATS_HELP, add_folder_options, may_be_folder
from nnet.runtime.options import EmbedOptions
from nnet.tasks.tables import embed_table

_COMPILER_FLAGS = ("cache-capacity", "cached-compiler-in", "cached-compiler-out", "use-shortcut")

# nnet3-xvector-compute lists these, and reads none of them.
_UNUSED_BY_KALDI = (
    "acoustic-scale",
    "extra-left-context",
    "extra-left-context-initial",
    "extra-right-context",
    "extra-right-context-final",
    "frame-subsampling-factor",
    "frames-per-chunk",
)


def main(argv: list[str]) -> None:
    flags = Flags("nnet-xvector-compute", __doc__)
    flags.argument("model", "a .raw or .mdl, or a model folder")
    flags.argument("feats", FEATS_HELP)
    flags.argument("output", "a table of vectors to write, such as ark:xvectors.ark")
    flags.options(EmbedOptions, PrecisionOptions)
    add_job_options(flags)
    flags.ignore(*_COMPILER_FLAGS, *_UNUSED_BY_KALDI)
    folder_options = add_folder_options(flags, with_xvectors=True) if may_be_folder(argv) else []
    args = flags.parse(argv)
    options = keywords(args, EmbedOptions, *folder_options) | job_keywords(args)
    embed_table(args.model, args.feats, args.output, precision=args.precision, **options)
