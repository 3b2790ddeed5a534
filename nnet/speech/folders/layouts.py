"""Where each kind of model folder keeps its files. Nothing large is read here."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import read_text
from nnet.formats.text.settings import keywords_of, read_settings
from nnet.limits import MAX_CONTEXT, MAX_ELEMENTS
from nnet.network import Network
from nnet.options import Options, option
from nnet.scalars import to_int
from nnet.speech.confs import among, first_existing, named_by_conf, read_keywords, relocated
from nnet.speech.features.options import FEATURE_TYPES
from nnet.speech.folders.options import FileOptions
from nnet.speech.ivectors.extractor import ExtractorFiles
from nnet.speech.ivectors.options import ExtractorFileOptions, IvectorOptions

_GRAPH_FILES = (
    "HCLG.fst",
    "HCLr.fst",
    "Gr.fst",
    "disambig_tid.int",
    "words.txt",
    "word_boundary.int",
    "tree",
    "den.fst",
)
_PHONE_FILES = tuple(
    f"{name}.{suffix}"
    for name in ("word_boundary", "align_lexicon", "optional_silence", "silence", "disambig")
    for suffix in ("int", "txt", "csl")
)
_LANG_FILES = (
    *_GRAPH_FILES,
    *(
        "phones.txt",
        "optional_silence.int",
        "silence.csl",
        "align_lexicon.int",
        "align_lexicon.txt",
        "num_pdfs",
        "lexicon.txt",
        "lexiconp.txt",
    ),
    *("frame_subsampling_factor", "cmvn_opts", "online_cmvn"),
)
_RESCORING_FILES = (  # Vosk's
    *("rescore/G.carpa", "rescore/G.fst", "rnnlm/final.raw", "rnnlm/word_feats.txt"),
    *("rnnlm/feat_embedding.final.mat", "rnnlm/special_symbol_opts.conf"),
)
_VOSK_MAX_COUNT = 100
_NO_PITCH = "this model needs pitch features, which nnet does not compute"


@dataclass
class ExtractorLayout:
    files: ExtractorFiles
    settings: dict[str, Any]  # those of IvectorOptions


@dataclass
class Layout:
    """A path that is not None is needed, though it may not exist: see `missing`."""

    folder: Path
    kind: str
    network: Path
    feature_type: str = "mfcc"
    feature_conf: Path | None = None
    cmvn_stats: Path | None = None  # if the network takes online CMVN
    cmvn_conf: Path | None = None  # its options; or, without `cmvn_stats`, those of apply-cmvn
    extractor: ExtractorLayout | None = None
    stated_subsampling: int | None = None
    other_files: list[Path] = field(default_factory=list)
    optional_files: list[Path] = field(default_factory=list)  # others that the folder's own decoder reads
    # For x-vectors
    is_speaker_model: bool = False
    extract_config: Path | None = None
    vad_conf: Path | None = None
    mean: Path | None = None
    transform: Path | None = None
    max_chunk_size: int | None = None  # the most frames that the network pools
    min_chunk_size: int = 25

    @property
    def frame_subsampling_factor(self) -> int:
        return self.stated_subsampling or 1

    def subsampling_factor(self, network: Network) -> int:
        """The one that the folder states; failing that, 3 for a chain model, as in nearly all of Kaldi's recipes."""
        if self.stated_subsampling or not _is_chain_model(network):
            return self.stated_subsampling or 1
        logging.getLogger("nnet").info(
            "%s: a chain model that states no frame-subsampling-factor: taking 3", self.folder
        )
        return 3

    def missing(self, needs_ivectors: bool) -> list[Path]:
        return [path for path in self._needed(needs_ivectors) if not os.path.isfile(path)]

    def _needed(self, with_ivectors: bool) -> list[Path]:
        needed = [self.network, *self.other_files, self.feature_conf, self.cmvn_stats, self.cmvn_conf, self.vad_conf]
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
            expected = "HCLG.fst, or HCLr.fst and Gr.fst, in it or in graph/"
            raise FormatError(f"{self.folder}: there is no decoding graph: expected {expected}")
        if not first_existing(place / "HCLG.fst", place / "Gr.fst"):
            raise FormatError(f"{place}: it has HCLr.fst, but not the Gr.fst that goes with it")
        return first_existing(place / "HCLG.fst") or place / "HCLr.fst"

    def find(self, *names: str) -> Path | None:
        """The first of these files, such as `tree` or `words.txt`, that is with the graph, the network or the lang."""
        homes = (
            self.graph_folder() or self.folder / "graph",
            self.network.parent,
            self.folder,
            self.folder / "data/lang",
        )
        paths = (place / name for name in names for home in homes for place in (home, home / "phones"))
        return next(filter(os.path.isfile, paths), None)

    def graph_files(self) -> list[Path]:
        return [path for name in _GRAPH_FILES if (path := self.find(name))]

    def decoder_files(self) -> list[Path]:
        """Every file that a decoder, or nnet, reads from this folder. A conf may name one that lies outside it."""
        files = [*self._needed(with_ivectors=True), *self.optional_files, *map(self.find, _LANG_FILES)]
        if place := self.graph_folder():
            files += [*(place / name for name in _GRAPH_FILES), *(place / "phones" / name for name in _PHONE_FILES)]
        files += [self.folder / name for name in _RESCORING_FILES]
        return list(dict.fromkeys(path for path in files if path and os.path.isfile(path)))

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)


def _is_chain_model(network: Network) -> bool:
    """Its phones can last a single frame, and it has no priors. A hybrid model's phones last three or more."""
    if "output-xent" in network.output_dims:
        return True
    if network.transitions is None or (len(network.priors) and np.ptp(network.priors) > 0):
        return False
    return all(len(hmm) - 1 in dict(hmm[0].transitions) for hmm in network.transitions.topology.entries if hmm)


def find_layout(folder: Path, given: FileOptions | None = None) -> Layout:
    """A folder that lacks some files is still known by the rest."""
    if not folder.is_dir():
        raise FormatError(f"{folder}: {'this is not a model folder' if folder.exists() else 'there is no such folder'}")
    if (folder / "am").is_dir() or (folder / "conf/model.conf").exists():
        layout = _vosk(folder)
    elif (folder / "conf/online.conf").exists() or (folder / "ivector_extractor").is_dir():
        layout = _kaldi_online(folder)
    elif nnet_dir := _xvector_nnet_dir(folder):
        layout = _kaldi_xvector(folder, nnet_dir)
    elif (folder / "final.ext.raw").exists() or (
        first_existing(folder / "mean.vec") and not first_existing(folder / "final.raw")
    ):
        layout = _vosk_speaker(folder)
    else:
        layout = _flat(folder)
    if not layout.is_speaker_model:
        _find_training_settings(layout)
    _use_given_files(layout, given or FileOptions())
    return layout


def _find_training_settings(layout: Layout) -> None:
    """Kaldi's training leaves these beside the network. A decoder's own conf comes before them."""
    home = layout.network.parent

    def found(name: str) -> Path | None:
        return first_existing(home / name, layout.folder / name)

    if not layout.stated_subsampling and (stated := found("frame_subsampling_factor")):
        layout.stated_subsampling = _number_in(stated)
    if not layout.cmvn_stats:
        layout.cmvn_conf = found("cmvn_opts")
        if found("online_cmvn"):
            layout.cmvn_stats = found("global_cmvn.stats") or home / "global_cmvn.stats"


def _use_given_files(layout: Layout, given: FileOptions) -> None:
    if given.feature_type:
        layout.feature_type, layout.feature_conf = given.feature_type, given.mfcc_config or given.fbank_config
    if given.ivector_extraction_config:
        layout.extractor = read_extractor_conf(given.ivector_extraction_config)
    layout.vad_conf = given.vad_config or layout.vad_conf
    layout.mean = given.mean_vec or layout.mean
    layout.transform = given.transform_mat or layout.transform


def _number_in(path: Path, least: int = 1, most: int = MAX_CONTEXT) -> int | None:
    """Kaldi keeps some numbers in files of their own."""
    if not path.exists():
        return None
    try:
        if least <= (number := to_int(read_text(path).strip())) <= most:
            return number
    except ValueError:
        pass
    raise ConfigError(f"{path}: expected a whole number from {least} to {most}")


def _find_features(layout: Layout, *places: Path) -> None:
    """mfcc.conf or fbank.conf, in the first of these folders that has one."""
    confs = [place / f"{kind}.conf" for place in places for kind in FEATURE_TYPES]
    layout.feature_conf = first_existing(*confs) or confs[0]
    layout.feature_type = layout.feature_conf.stem


class _DecoderOptions(Options):
    """The lines of online.conf and model.conf that bear on the network's output."""

    frame_subsampling_factor: int | None = option(None, "", at_least=1, at_most=MAX_CONTEXT)
    feature_type: str = option("mfcc", "", choices=tuple(FEATURE_TYPES))
    mfcc_config: str = option("", "")
    fbank_config: str = option("", "")
    add_pitch: bool = option(False, "")
    online_pitch_config: str = option("", "")
    cmvn_config: str = option("", "")
    global_cmvn_stats: str = option("", "")
    ivector_extraction_config: str = option("", "")


def _read_decoder_conf(conf: Path) -> _DecoderOptions:
    flags = {each.flag for each in _DecoderOptions.declared().values()}
    settings = [setting for setting in read_settings(conf) if setting.name in flags] if conf.is_file() else []
    return _DecoderOptions(**keywords_of(settings, _DecoderOptions))


def _vosk(folder: Path) -> Layout:
    model_conf = folder / "conf/model.conf"
    layout = Layout(folder, "Vosk model", folder / "am/final.mdl", other_files=[model_conf])
    _find_features(layout, folder / "conf")
    _find_vosk_extras(layout, folder / "conf", folder / "am")
    layout.stated_subsampling = _read_decoder_conf(model_conf).frame_subsampling_factor
    return layout


def _flat(folder: Path) -> Layout:
    """Vosk's older layout, or any network with its mfcc.conf."""
    network = first_existing(folder / "final.mdl", folder / "final.raw") or folder / "final.mdl"
    if not network.exists():
        _refuse_outer_folder(folder)
    is_vosk = network.suffix == ".mdl" and (folder / "mfcc.conf").exists()
    layout = Layout(folder, "Vosk model, older layout" if is_vosk else "model folder", network)
    layout.stated_subsampling = _number_in(folder / "frame_subsampling_factor") or (3 if is_vosk else None)
    _find_features(layout, folder, folder / "conf")
    _find_vosk_extras(layout, folder, folder)
    _find_xvector_extras(layout, folder, [folder, folder / "conf"])
    if not is_vosk and (folder / "cmvn_opts").exists():  # training leaves global statistics whether it used them or not
        layout.cmvn_stats = None
    return layout


def _refuse_outer_folder(folder: Path) -> None:
    """An archive is often unpacked into a folder of its own name."""
    for name in ("am/final.mdl", "final.mdl", "final.raw", "final.ext.raw", "exp/*/extract.config"):
        for path in sorted(folder.glob(f"*/{name}")):
            inner = folder / path.relative_to(folder).parts[0]
            raise FormatError(f"{folder}: this folder holds no model itself; did you mean {inner}?")


def _find_vosk_extras(layout: Layout, conf_dir: Path, am_dir: Path) -> None:
    if (conf_dir / "pitch.conf").exists():
        raise ConfigError(f"{conf_dir / 'pitch.conf'}: {_NO_PITCH}")
    layout.cmvn_stats = first_existing(am_dir / "global_cmvn.stats")
    files = _extractor_files(layout.folder / "ivector", layout.folder / "ivector")
    layout.extractor = ExtractorLayout(files, {"max_count": _VOSK_MAX_COUNT})


def _extractor_files(models: Path, confs: Path) -> ExtractorFiles:
    return ExtractorFiles(
        lda_matrix=models / "final.mat",
        global_cmvn_stats=models / "global_cmvn.stats",
        cmvn_config=confs / "online_cmvn.conf",
        splice_config=confs / "splice.conf",
        diag_ubm=models / "final.dubm",
        ivector_extractor=models / "final.ie",
    )


def _kaldi_online(folder: Path) -> Layout:
    online_conf = folder / "conf/online.conf"
    layout = Layout(folder, "Kaldi online-decoding folder", folder / "final.mdl", other_files=[online_conf])
    stated = _read_decoder_conf(online_conf)

    def file_of(name: str) -> Path | None:
        return relocated(Path(written), folder) if (written := getattr(stated, name)) else None

    if stated.add_pitch:
        raise ConfigError(f"{online_conf}: --add-pitch: {_NO_PITCH}")
    layout.feature_type, layout.feature_conf = stated.feature_type, file_of(f"{stated.feature_type}_config")
    if cmvn_conf := file_of("cmvn_config"):
        layout.cmvn_conf, layout.cmvn_stats = cmvn_conf, file_of("global_cmvn_stats") or folder / "global_cmvn.stats"
    layout.stated_subsampling = stated.frame_subsampling_factor

    extractor_conf = file_of("ivector_extraction_config")
    if extractor_conf and os.path.isfile(extractor_conf):
        layout.other_files.append(extractor_conf)
        layout.extractor = read_extractor_conf(extractor_conf, folder)
    elif (
        extractor_conf or not online_conf.is_file()
    ):  # the script's usual files, so that all that is missing can be listed
        layout.other_files.append(extractor_conf or folder / "conf/ivector_extractor.conf")
        layout.extractor = ExtractorLayout(_extractor_files(folder / "ivector_extractor", folder / "conf"), {})
    return layout


def read_extractor_conf(path: Path, folder: Path | None = None) -> ExtractorLayout:
    """An ivector_extractor.conf of this model folder; or, without one, of any folder."""
    keywords = read_keywords(path, ExtractorFileOptions, IvectorOptions)
    with located(str(path)):
        written = ExtractorFiles.of(ExtractorFileOptions(**among(keywords, ExtractorFileOptions)))
    files = [relocated(each, folder) if folder else named_by_conf(each, path) for each in written]
    return ExtractorLayout(ExtractorFiles(*files), among(keywords, IvectorOptions))


def _xvector_nnet_dir(folder: Path) -> Path | None:
    """The folder itself, or the one under exp/ if this is the top of an archive as Kaldi releases them."""
    places = [folder, *sorted(folder.glob("exp/*"))]
    return next((place for place in places if first_existing(place / "extract.config", place / "max_chunk_size")), None)


def _above_exp(nnet_dir: Path) -> Path | None:
    """The recipe's own folder, if this is one of its exp/*, whether by its name or behind a link."""
    paths = nnet_dir, nnet_dir.absolute(), nnet_dir.resolve()
    return next((path.parent.parent for path in paths if path.parent.name == "exp"), None)


def _kaldi_xvector(folder: Path, nnet_dir: Path) -> Layout:
    layout = Layout(folder, "Kaldi x-vector folder", nnet_dir / "final.raw", is_speaker_model=True)
    places = [folder / "conf", nnet_dir]
    if top := _above_exp(nnet_dir):
        places.append(top / "conf")
    _find_features(layout, *places)
    _find_xvector_extras(layout, nnet_dir, places)
    layout.extract_config = first_existing(nnet_dir / "extract.config")
    layout.max_chunk_size = _number_in(nnet_dir / "max_chunk_size", least=-1, most=MAX_ELEMENTS) or None
    layout.min_chunk_size = _number_in(nnet_dir / "min_chunk_size") or layout.min_chunk_size
    return layout


def _vosk_speaker(folder: Path) -> Layout:
    layout = Layout(folder, "Vosk speaker model", folder / "final.ext.raw", is_speaker_model=True, min_chunk_size=50)
    _find_features(layout, folder)
    _find_xvector_extras(layout, folder, [folder])
    return layout


def _find_xvector_extras(layout: Layout, nnet_dir: Path, conf_dirs: list[Path]) -> None:
    layout.vad_conf = first_existing(*(place / "vad.conf" for place in conf_dirs))
    # Kaldi's recipes leave the transform and its mean with the x-vectors that they were estimated on.
    places = [nnet_dir, *sorted(nnet_dir.glob("xvectors*"))]
    if top := _above_exp(nnet_dir):
        places += sorted(top.glob("exp/xvectors*"))
    layout.transform = first_existing(*(place / "transform.mat" for place in places)) or nnet_dir / "transform.mat"
    # The SRE16 recipe leaves a mean only with other x-vectors than the transform's.
    means = [place / "mean.vec" for place in (layout.transform.parent, *places)]
    layout.mean = first_existing(*means) or means[0]
