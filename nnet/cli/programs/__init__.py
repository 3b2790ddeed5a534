"""The list of programs. Program `am-copy` is the module `nnet.cli.programs.am_copy`, which has `main(argv)`."""

from __future__ import annotations

PROGRAMS = {
    "transcribe": "write the words that are spoken in audio",
    "finetune": "adapt a model folder to recordings and their transcripts",
    "adapt-lm": "teach a model the words and phrases of a text",
    "score": "measure a model folder's word and character error rates",
    "align": "find the times of words and phones",
    "recover": "write a model folder's lexicon and denominator graph",
    "features": "compute MFCC, filterbank, PLP or pitch features",
    "ivectors": "extract online i-vectors",
    "compute": "run a network on features",
    "xvector-compute": "extract one embedding per utterance",
    "train": "train a network",
    "compute-prob": "measure a network on examples",
    "chain-train": "train a network on chain examples",
    "chain-compute-prob": "measure a network on chain examples",
    "init": "make a network from a config, or add to one",
    "copy": "convert or edit a raw network",
    "am-copy": "convert or edit an acoustic model",
    "info": "describe or draw a network",
    "am-info": "describe an acoustic model",
    "average": "average the parameters of networks",
    "export": "write a network as ONNX",
    "component-test": "check components on every device",
    "devices": "list the devices of this machine",
    "link-as-kaldi": "make links to these programs under Kaldi's names",
}

# These are run only as `nnet devices` and so on. Each of the others also has a script, such as `nnet-copy`.
WITHOUT_SCRIPT = ("devices", "link-as-kaldi")

# Kaldi's programs, and the command line that does the job of each.
NAMESAKES = {
    "compute-and-process-kaldi-pitch-feats": ["features", "--type=pitch"],
    "compute-fbank-feats": ["features", "--type=fbank"],
    "compute-kaldi-pitch-feats": ["features", "--type=raw-pitch"],
    "compute-mfcc-feats": ["features", "--type=mfcc"],
    "compute-plp-feats": ["features", "--type=plp"],
    "ivector-extract-online2": ["ivectors"],
    "nnet3-am-copy": ["am-copy"],
    "nnet3-am-info": ["am-info"],
    "nnet3-average": ["average"],
    "nnet3-chain-compute-prob": ["chain-compute-prob"],
    "nnet3-chain-train": ["chain-train"],
    "nnet3-compute": ["compute"],
    "nnet3-compute-prob": ["compute-prob"],
    "nnet3-copy": ["copy"],
    "nnet3-info": ["info"],
    "nnet3-init": ["init"],
    "nnet3-train": ["train"],
    "nnet3-xvector-compute": ["xvector-compute"],
}


def module_of(program: str) -> str:
    return f"nnet.cli.programs.{program.replace('-', '_')}"
