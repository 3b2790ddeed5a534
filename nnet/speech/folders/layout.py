"""Where one model folder keeps its files. `layouts` knows the kinds of folder."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnet.errors import FormatError
from nnet.network import Network
from nnet.speech.confs import first_existing
from nnet.speech.ivectors.extractor import ExtractorFiles

# What decoders read, by where it is looked for.
_FSTS = ("HCLG.fst", "HCLr.fst", "Gr.fst", "den.fst")
_GRAPH_FILES = (*_FSTS, "disambig_tid.int", "words.txt", "word_boundary.int", "tree")
_PHONE_LISTS = ("word_boundary", "align_lexicon", "optional_silence", "silence", "disambig")
_PHONE_FILES = tuple(f"{name}.{suffix}" for name in _PHONE_LISTS for suffix in ("int", "txt", "csl"))
_LANG_FILES = ("phones.txt", "num_pdfs", "lexicon.txt", "lexiconp.txt")
_TRAINING_FILES = ("frame_subsampling_factor", "cmvn_opts", "online_cmvn")
_FOLDER_FILES = (
    "conf/online_cmvn.conf",  # which cmvn_opts may name
    *("rescore/G.carpa", "rescore/G.fst", "rnnlm/final.raw", "rnnlm/word_feats.txt"),  # Vosk's rescoring
    *("rnnlm/feat_embedding.final.mat", "rnnlm/special_symbol_opts.conf"),
)


@dataclass
class ExtractorLayout:
    files: ExtractorFiles
    settings: dict[str, Any]  # those of IvectorOptions


@dataclass
class Layout:
    """A path that is not None is one that the folder needs. It may not exist: see `missing`."""

    folder: Path
    kind: str
    network: Path
    feature_type: str = "mfcc"
    feature_conf: Path | None = None
    offers_pitch: bool = False  # for a network that takes more than the other features
    pitch_conf: Path | None = None
    cmvn_stats: Path | None = None  # if the network takes online CMVN
    cmvn_conf: Path | None = None  # its options; or, without `cmvn_stats`, those of apply-cmvn
    extractor: ExtractorLayout | None = None
    stated_subsampling: int | None = None
    is_vosk: bool = False  # whether Vosk loads it as it is
    is_online: bool = True  # whether it is for an online decoder, whose resampler is not compute-mfcc-feats'
    other_files: list[Path] = field(default_factory=list)  # confs that the layout itself was read from
    # For x-vectors
    is_speaker_model: bool = False
    extract_config: Path | None = None
    vad_conf: Path | None = None
    mean: Path | None = None
    transform: Path | None = None
    max_chunk_size: int | None = None  # the most frames that the network pools
    min_chunk_size: int = 25

    def subsampling_factor(self, network: Network) -> int:
        """The one that the folder states; failing that, 3 for a chain model, as in nearly all of Kaldi's recipes."""
        if self.stated_subsampling or not _is_chain_model(network):
            return self.stated_subsampling or 1
        logging.getLogger("nnet").info("%s: taking a chain model's usual frame-subsampling-factor, 3", self.folder)
        return 3

    def missing(self, needs_ivectors: bool) -> list[Path]:
        return [path for path in self._needed(needs_ivectors) if not os.path.isfile(path)]

    def _needed(self, with_ivectors: bool) -> list[Path]:
        confs = self.feature_conf, self.pitch_conf, self.cmvn_conf, self.vad_conf
        needed = [self.network, *self.other_files, *confs, self.cmvn_stats]
        if with_ivectors and self.extractor:
            needed += self.extractor.files
        return list(dict.fromkeys(filter(None, needed)))

    def graph_folder(self) -> Path | None:
        """The first place that holds HCLG.fst or HCLr.fst. Kaldi's recipes leave theirs in graph_tgsmall/ or so."""
        homes = (self.folder, self.network.parent)
        places = [place for home in homes for place in (home / "graph", home, *sorted(home.glob("*graph*")))]
        return next((place for place in places if first_existing(place / "HCLG.fst", place / "HCLr.fst")), None)

    def graph(self) -> Path:
        """HCLG.fst, or HCLr.fst with Gr.fst beside it."""
        place = self.graph_folder()
        if place is None:
            expected = "HCLG.fst, or HCLr.fst and Gr.fst, in it or in graph/; copy or link there what mkgraph.sh made"
            raise FormatError(f"{self.folder}: there is no decoding graph: expected {expected}")
        if not first_existing(place / "HCLG.fst", place / "Gr.fst"):
            raise FormatError(f"{place}: it has HCLr.fst, but not the Gr.fst that goes with it")
        return first_existing(place / "HCLG.fst") or place / "HCLr.fst"

    def find(self, *names: str) -> Path | None:
        """The first of these files, such as `tree` or `words.txt`, that is with the graph, the network or the lang."""
        graph = self.graph_folder() or self.folder / "graph"
        homes = graph, self.network.parent, self.folder, self.folder / "data/lang"
        paths = (place / name for name in names for home in homes for place in (home, home / "phones"))
        return next(filter(os.path.isfile, paths), None)

    def graph_files(self) -> list[Path]:
        return [path for name in _GRAPH_FILES if (path := self.find(name))]

    def decoder_files(self) -> list[Path]:
        """Every file that a decoder, or nnet, reads from this folder. A conf may name one that lies outside it."""
        anywhere = *_GRAPH_FILES, *_PHONE_FILES, *_LANG_FILES, *_TRAINING_FILES
        files = [*self._needed(with_ivectors=True), *map(self.find, anywhere)]
        if place := self.graph_folder():
            files += [*(place / name for name in _GRAPH_FILES), *(place / "phones" / name for name in _PHONE_FILES)]
        files += [self.folder / name for name in _FOLDER_FILES]
        return list(dict.fromkeys(path for path in files if path and os.path.isfile(path)))

    def shown(self, path: Path) -> str:
        """The name that messages give to one of the folder's files."""
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)


def _is_chain_model(network: Network) -> bool:
    """A chain model's phones can last a single frame. A hybrid model's last three or more, and it has priors."""
    if "output-xent" in network.output_dims:
        return True
    if network.transitions is None:
        return False
    topology = network.transitions.topology
    if topology.plain and len(network.priors) and np.ptp(network.priors) > 0:
        return False
    return all(len(hmm) - 1 in dict(hmm[0].transitions) for hmm in topology.entries if hmm)
