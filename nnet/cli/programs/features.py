"""Compute MFCC, filterbank, PLP or pitch features, as compute-mfcc-feats and its kin do.

nnet-features --config=conf/mfcc.conf scp:wav.scp ark,scp:feats.ark,feats.scp
nnet-features --type=fbank --num-mel-bins=80 --allow-downsample recordings/ ark:feats.ark
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords
from nnet.speech.audio.options import AUDIO_HELP
from nnet.speech.features.tables import FEATURE_TABLE_OPTIONS, write_features


def main(argv: list[str]) -> None:
    flags = Flags("nnet-features", __doc__)
    flags.argument("audio", AUDIO_HELP)
    flags.argument("output", "a table to write, such as ark:feats.ark")
    flags.table_options()
    flags.options(*FEATURE_TABLE_OPTIONS)
    args = flags.parse(argv)
    write_features(args.audio, args.output, allow_pipes=args.allow_pipes, **keywords(args, *FEATURE_TABLE_OPTIONS))
