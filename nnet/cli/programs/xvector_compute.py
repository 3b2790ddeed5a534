"""Extract one embedding for each utterance, from a network that pools over time.

nnet-xvector-compute --whiten vosk-model-spk/ recordings/ ark:xvectors.ark
nnet-xvector-compute --node=tdnn6.affine --min-chunk-size=25 final.raw scp:feats.scp ark:xvectors.ark
"""

from __future__ import annotations

import os

import nnet
from nnet.cli.parsing.device_flags import add_device_options, add_precision_option, open_device, profiled
from nnet.cli.parsing.flags import COMPUTATION_FLAGS, Flags, at_least
from nnet.cli.utterances import Utterances, may_take_audio, refuse_audio
from nnet.errors import located
from nnet.formats.io.files import input_name
from nnet.formats.tables.table import TableWriter
from nnet.graph.edits.collapse import collapsed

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
    flags.argument(
        "feats", "a table of matrices, such as scp:feats.scp; for a folder, audio: a file, a folder or scp:wav.scp"
    )
    flags.argument("output", "a table of vectors to write, such as ark:xvectors.ark")
    flags.option("chunk-size", -1, "average the embeddings of chunks of this many frames; -1 is the whole utterance")
    flags.option("min-chunk-size", 100, "the fewest frames in a chunk", at_least(1))
    flags.option("pad-input", True, "pad a shorter chunk by repeating its ends; if false, skip it")
    flags.option("node", "output", "the node to output, which may be any after the pooling")
    add_precision_option(flags)
    add_device_options(flags)
    flags.table_options()
    flags.ignore(*COMPUTATION_FLAGS, *_COMPILER_FLAGS, *_UNUSED_BY_KALDI)
    if may_take_audio(argv):
        from nnet.cli.folders import add_xvector_options

        add_xvector_options(flags)
    args = flags.parse(argv)

    if os.path.isdir(args.model):
        from nnet.cli import folders

        folders.embed(args)
        return
    with located(input_name(args.model)):
        network = collapsed(nnet.read(args.model, open_device(args)).with_output(args.node))
        network = network.with_precision(args.precision)
    refuse_audio(args.feats)
    with (
        TableWriter(args.output, "vector", args.allow_pipes) as writer,
        Utterances(args.feats, args.allow_pipes) as utterances,
        profiled(network, args),
    ):
        for key, feats in utterances:
            if len(feats) < args.min_chunk_size and not args.pad_input:
                utterances.skip(f"Minimum chunk size of {args.min_chunk_size} is greater than the length of {key}")
                continue
            with located(f"{utterances.name}: key '{key}'"):
                embedding = network.embed(feats, args.chunk_size, args.min_chunk_size, args.pad_input)
            writer.write(key, embedding)
