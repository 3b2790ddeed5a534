"""Extract online i-vectors, as ivector-extract-online2 does. A speaker's state is carried across their utterances.

nnet-ivectors --config=conf/ivector_extractor.conf ark:spk2utt scp:feats.scp ark:ivectors.ark
"""

from __future__ import annotations

import os

from nnet.cli.parsing.flags import Flags, keywords
from nnet.speech.ivectors.tables import IVECTOR_TABLE_OPTIONS, write_ivectors


def main(argv: list[str]) -> None:
    flags = Flags("nnet-ivectors", __doc__)
    flags.argument("spk2utt", "lines of a speaker and their utterances, such as ark:spk2utt")
    flags.argument("feats", "a table of features, such as scp:feats.scp")
    flags.argument("output", "a table to write, such as ark:ivectors.ark")
    flags.table_options()
    flags.options(*IVECTOR_TABLE_OPTIONS)
    args = flags.parse(argv)
    config = next(filter(os.path.isfile, reversed(args.config)), None)  # the extractor's files may have moved with it
    options = keywords(args, *IVECTOR_TABLE_OPTIONS)
    write_ivectors(args.spk2utt, args.feats, args.output, config=config, allow_pipes=args.allow_pipes, **options)
