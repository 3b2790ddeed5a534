"""Run a model folder on audio, or a network on a table of features.

nnet-compute vosk-model/ speech.wav ark:out.ark
nnet-compute final.raw scp:feats.scp ark:out.ark
nnet-compute --frame-subsampling-factor=3 --online-ivectors=scp:iv.scp --online-ivector-period=10 \\
    final.mdl scp:feats.scp ark:-
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import PrecisionOptions, add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords, to_table
from nnet.cli.parsing.folder_flags import FEATS_HELP, add_folder_options, may_be_folder
from nnet.runtime.options import ComputeOptions
from nnet.tasks.tables import compute_table

_TABLES = {
    "ivectors": "a table with an i-vector for each utterance or speaker",
    "utt2spk": "the speaker of each utterance, for a model folder, or if --ivectors is by speaker",
    "online-ivectors": "a table with a matrix of i-vectors for each utterance",
}


def main(argv: list[str]) -> None:
    flags = Flags("nnet-compute", __doc__)
    flags.argument("model", "a .raw or .mdl, or a model folder")
    flags.argument("feats", FEATS_HELP)
    flags.argument("output", "a table to write, such as ark:out.ark")
    flags.options(ComputeOptions, PrecisionOptions)
    for name, help in _TABLES.items():
        flags.option(name, None, help, to_table)
    add_job_options(flags)
    folder_options = add_folder_options(flags) if may_be_folder(argv) else []
    args = flags.parse(argv)
    options = keywords(args, ComputeOptions, *folder_options) | job_keywords(args)
    tables = {"ivectors": args.ivectors, "utt2spk": args.utt2spk, "online_ivectors": args.online_ivectors}
    compute_table(args.model, args.feats, args.output, precision=args.precision, **tables, **options)
