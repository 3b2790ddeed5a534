"""A folder in Vosk's layout for a model in any layout. The large files are links, and the confs are written afresh."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, FormatError
from nnet.formats.fst import Fst, write_fst
from nnet.formats.io.files import read_text
from nnet.formats.io.jobs import note_input
from nnet.speech.folders.folder import ModelFolder
from nnet.speech.folders.layout import Layout

# What Vosk itself takes for a folder that has no model.conf.
_SEARCH = "--max-active=7000 --beam=13.0 --lattice-beam=6.0"
_ENDPOINTS = " ".join(f"--endpoint.rule{n}.min-trailing-silence={s}" for n, s in ((2, 0.5), (3, 1.0), (4, 2.0)))
_SILENCE_PHONES = "1:2:3:4:5:6:7:8:9:10"


def write_vosk_folder(folder: ModelFolder, out: Path, grammar_words: Mapping[str, int] | None = None) -> None:
    """Its features have no dither. With `grammar_words`, and their labels in HCLr.fst, it is for a grammar."""
    _require_decodable(folder)
    layout, front_end = folder.layout, folder.front_end
    for path in layout.decoder_files():
        note_input(path)
    graph = layout.graph()
    links = {
        "am/final.mdl": layout.network,
        "am/global_cmvn.stats": layout.cmvn_stats,
        f"graph/{graph.name}": graph,
        "graph/disambig_tid.int": layout.find("disambig_tid.int"),
        "graph/phones/word_boundary.int": layout.find("word_boundary.int"),
    }
    texts = {
        "conf/model.conf": _decoder_conf(folder),
        f"conf/{layout.feature_type}.conf": front_end.features.options.as_conf() + "--dither=0\n",  # the last counts
    }
    if graph.name == "HCLr.fst" and not links["graph/disambig_tid.int"]:
        raise FormatError(f"{graph.parent}: it has HCLr.fst, but not the disambig_tid.int that Vosk needs with it")
    if front_end.features.pitch:
        texts["conf/pitch.conf"] = front_end.features.pitch.as_conf() + "--delta-pitch-noise-stddev=0\n"
    if extractor := front_end.extractor:
        files, splice = extractor.files, extractor.splice
        links["ivector/final.ie"], links["ivector/final.dubm"] = files.ivector_extractor, files.diag_ubm
        links["ivector/final.mat"], links["ivector/global_cmvn.stats"] = files.lda_matrix, files.global_cmvn_stats
        links["ivector/online_cmvn.conf"] = files.cmvn_config
        texts["ivector/splice.conf"] = f"--left-context={splice.left_context}\n--right-context={splice.right_context}\n"
    if grammar_words:
        # Vosk takes a grammar's labels from the model's symbols, which are HCLr.fst's only in some folders.
        symbols = {"<eps>": 0, **grammar_words}
        texts["graph/words.txt"] = "".join(f"{word} {label}\n" for word, label in symbols.items())
    else:
        links |= _language_model_files(layout)

    for name in [*links, *texts]:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (out / name).write_text(text, "utf-8", "surrogateescape")
    for name, target in links.items():
        if target and target.exists():
            _link(out / name, target)
    if grammar_words:  # Vosk wants a Gr.fst, though it does not use it
        no_arcs = np.zeros(0, int)
        write_fst(out / "graph/Gr.fst", Fst.from_arcs(0, [0.0], no_arcs, no_arcs, no_arcs, np.zeros(0), no_arcs))


def _require_decodable(folder: ModelFolder) -> None:
    place = folder.layout.folder
    if folder.network.transitions is None:
        raise ConfigError(f"{folder.layout.network}: a bare network cannot decode: it has no transition model")
    if folder.layout.feature_type == "plp":
        raise ConfigError(f"{place}: Vosk cannot decode this model, as it does not compute PLP features")
    if folder.front_end.needs_whole_utterances:
        raise ConfigError(f"{place}: Vosk cannot decode this model, whose cmvn_opts normalise whole utterances")


def _language_model_files(layout: Layout) -> dict[str, Path | None]:
    files = {"graph/Gr.fst": layout.graph().with_name("Gr.fst"), "graph/words.txt": layout.find("words.txt")}
    rescoring = (path for name in ("rescore", "rnnlm") for path in (layout.folder / name).glob("*"))
    return files | {f"{path.parent.name}/{path.name}": path for path in rescoring if path.is_file()}


def _decoder_conf(folder: ModelFolder) -> str:
    layout, factor = folder.layout, folder.frame_subsampling_factor
    if (own := layout.folder / "conf/model.conf").is_file():
        return f"{read_text(own)}\n--frame-subsampling-factor={factor}\n"
    listing = layout.find("silence.csl") or layout.find("optional_silence.int")
    silence = _SILENCE_PHONES if layout.is_vosk else read_text(listing).strip() if listing else "1"
    priors = folder.network.priors
    scale = 0.1 if len(priors) and np.ptp(priors) > 0 else 1.0  # Kaldi's for a hybrid model, and for a chain model
    flags = f"--acoustic-scale={scale} --frame-subsampling-factor={factor} --endpoint.silence-phones={silence}"
    return "".join(f"{flag}\n" for flag in f"{_SEARCH} {_ENDPOINTS} {flags}".split())


def _link(path: Path, target: Path) -> None:
    try:
        os.symlink(target.resolve(), path)
    except OSError:  # Windows lets few users make links
        shutil.copyfile(target, path)
