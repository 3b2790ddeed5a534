"""The kinds of model folder: how each is recognised, and where it keeps its files. Nothing large is read here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import read_text
from nnet.formats.text.settings import keywords_of, read_settings
from nnet.limits import MAX_CONTEXT, MAX_ELEMENTS
from nnet.options import Options, option
from nnet.scalars import to_int
from nnet.speech.confs import among, first_existing, named_by_conf, read_keywords, relocated
from nnet.speech.features.options import FEATURE_TYPES
from nnet.speech.folders.layout import ExtractorLayout, Layout
from nnet.speech.folders.options import FileOptions
from nnet.speech.ivectors.extractor import ExtractorFiles
from nnet.speech.ivectors.options import ExtractorFileOptions, IvectorOptions

_MAX_COUNT = 100  # of i-vectors, in Vosk and from prepare_online_decoding.sh
_FEATURE_CONFS = tuple(f"{name}.conf" for name in FEATURE_TYPES)
_HIRES_CONFS = ("mfcc_hires.conf", "mfcc-hires.conf", "fbank_hires.conf")  # in a recipe, mfcc.conf is the GMM's
_PITCH_CONFS = ("online_pitch.conf", "pitch.conf")


def find_layout(folder: Path, given: FileOptions | None = None) -> Layout:
    """A folder that lacks some files is still known by the rest."""
    if not folder.is_dir():
        raise FormatError(f"{folder}: {'this is not a model folder' if folder.exists() else 'there is no such folder'}")

    def has(name: str) -> bool:
        return os.path.exists(folder / name)

    if (folder / "am").is_dir() or has("conf/model.conf"):
        layout = _vosk(folder)
    elif has("conf/online.conf"):
        layout = _kaldi_online(folder, folder)
    elif _is_zamia(folder):
        layout = _zamia(folder)
    elif has("ivector_extractor") or has("ivector_extractor.conf"):
        layout = _active_grammar(folder)
    elif nnet_dir := _xvector_nnet_dir(folder):
        layout = _kaldi_xvector(folder, nnet_dir)
    elif has("final.ext.raw") or (has("mean.vec") and not has("final.raw")):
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
    if given.online_pitch_config:
        layout.offers_pitch, layout.pitch_conf = True, given.online_pitch_config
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


def _first_in(places: Iterable[Path], *names: str) -> Path | None:
    return first_existing(*(place / name for place in places for name in names))


def _find_features(layout: Layout, places: list[Path], names: tuple[str, ...] = _FEATURE_CONFS) -> None:
    layout.feature_conf = _first_in(places, *names) or places[0] / names[0]
    layout.feature_type = next(name for name in FEATURE_TYPES if layout.feature_conf.name.startswith(name))
    layout.pitch_conf = _first_in(places, *(("pitch.conf",) if layout.is_vosk else _PITCH_CONFS))
    layout.offers_pitch = layout.pitch_conf is not None


def _find_extractor(places: list[Path]) -> ExtractorLayout:
    """Each file by its usual name, in the first of these folders that has it."""

    def found(*names: str) -> Path:
        return first_existing(*(place / name for name in names for place in places)) or places[0] / names[0]

    files = ExtractorFiles(
        lda_matrix=found("final.mat"),
        global_cmvn_stats=found("global_cmvn.stats"),
        cmvn_config=found("online_cmvn.conf"),
        splice_config=found("splice.conf", "splice_opts"),
        diag_ubm=found("final.dubm"),
        ivector_extractor=found("final.ie"),
    )
    return ExtractorLayout(files, {"max_count": _MAX_COUNT})


def _use_recipes_extractor(layout: Layout, places: list[Path]) -> None:
    """Its conf gives the settings. The paths in that are another machine's, and are not read."""
    layout.extractor = extractor = _find_extractor(places)
    if conf := _first_in(places, "ivector_extractor.conf"):
        extractor.settings = among(read_keywords(conf, ExtractorFileOptions, IvectorOptions), IvectorOptions)
        layout.other_files.append(conf)
    if marker := _first_in(places, "online_cmvn_iextractor"):
        extractor.settings.setdefault("online_cmvn_iextractor", True)
        layout.other_files.append(marker)


class _DecoderOptions(Options):
    """The lines of online.conf and model.conf that bear on the network's output."""

    frame_subsampling_factor: int | None = option(None, "", at_least=1, at_most=MAX_CONTEXT)
    feature_type: str = option("mfcc", "", choices=tuple(FEATURE_TYPES))
    mfcc_config: str = option("", "")
    fbank_config: str = option("", "")
    plp_config: str = option("", "")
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
    layout = Layout(folder, "Vosk model", folder / "am/final.mdl", is_vosk=True, other_files=[model_conf])
    _find_features(layout, [folder / "conf"])
    layout.cmvn_stats = first_existing(folder / "am/global_cmvn.stats")
    layout.extractor = _find_extractor([folder / "ivector"])
    layout.stated_subsampling = _read_decoder_conf(model_conf).frame_subsampling_factor
    return layout


def _flat(folder: Path) -> Layout:
    """Vosk's older layout, or any network with its mfcc.conf."""
    network = first_existing(folder / "final.mdl", folder / "final.raw") or folder / "final.mdl"
    is_vosk = network.suffix == ".mdl" and (folder / "mfcc.conf").exists()
    kind = "Vosk model, older layout" if is_vosk else "model folder"
    layout = Layout(folder, kind, network, is_vosk=is_vosk, is_online=is_vosk)
    places = [folder, folder / "conf"]
    _find_features(layout, places, (*_FEATURE_CONFS, *_HIRES_CONFS))
    if not (network.exists() and _first_in(places, *_FEATURE_CONFS, *_HIRES_CONFS)):
        _refuse_neighbouring_folder(folder, network.exists())
    _find_xvector_extras(layout, folder, places)
    layout.extractor = _find_extractor([folder / "ivector"])
    if is_vosk:
        layout.stated_subsampling = _number_in(folder / "frame_subsampling_factor") or 3
    if is_vosk or not (folder / "cmvn_opts").exists():  # training leaves global statistics whether it used them or not
        layout.cmvn_stats = first_existing(folder / "global_cmvn.stats")
    return layout


def _refuse_neighbouring_folder(folder: Path, has_network: bool) -> None:
    """An archive is often unpacked into a folder of its own name; and Zamia's model/ is not the whole model."""
    if has_network and folder.name == "model" and _is_zamia(folder.parent):
        raise FormatError(f"{folder}: this is only a part of a model folder; did you mean {folder.parent}?")
    names = ("am/final.mdl", "model/final.mdl", "final.mdl", "final.raw", "final.ext.raw", "exp/*/extract.config")
    for name in () if has_network else names:
        for path in sorted(folder.glob(f"*/{name}")):
            inner = folder / path.relative_to(folder).parts[0]
            raise FormatError(f"{folder}: this folder holds no model itself; did you mean {inner}?")


def _is_zamia(folder: Path) -> bool:
    has_network = (folder / "model/final.mdl").exists() and not _first_in([folder], "final.mdl", "final.raw")
    return has_network and _first_in([folder], "conf", "extractor", "online/conf") is not None


def _zamia(folder: Path) -> Layout:
    """A recipe's files, as Zamia and Rhasspy ship them. Rhasspy's training adds online/, and decodes with that."""
    if (folder / "online/conf/online.conf").exists():
        layout = _kaldi_online(folder, folder / "online")
    else:
        layout = Layout(folder, "", folder)
        _find_features(layout, [folder / "conf"], (*_HIRES_CONFS, *_FEATURE_CONFS))
        names = ("extractor", "ivectors_test_hires/conf")
        places = [home / name for home in (folder, folder / "model") for name in names]
        _use_recipes_extractor(layout, [*places, folder / "conf"])
    layout.kind, layout.network = "Zamia or Rhasspy model", folder / "model/final.mdl"
    return layout


def _active_grammar(folder: Path) -> Layout:
    """What prepare_online_decoding.sh makes, without online.conf. Its converter puts all the files in one folder."""
    layout = Layout(folder, "kaldi-active-grammar model", folder / "final.mdl")
    _find_features(layout, [folder / "conf", folder], (*_HIRES_CONFS, *_FEATURE_CONFS))
    _use_recipes_extractor(layout, [folder / "ivector_extractor", folder / "conf", folder])
    return layout


def _kaldi_online(folder: Path, home: Path) -> Layout:
    """`home` is what prepare_online_decoding.sh made: the folder itself, or a part of it."""
    online_conf = home / "conf/online.conf"
    layout = Layout(folder, "Kaldi online-decoding folder", home / "final.mdl", other_files=[online_conf])
    stated = _read_decoder_conf(online_conf)

    def file_of(name: str) -> Path | None:
        return relocated(Path(written), home) if (written := getattr(stated, name)) else None

    layout.feature_type, layout.feature_conf = stated.feature_type, file_of(f"{stated.feature_type}_config")
    if stated.add_pitch:
        layout.offers_pitch, layout.pitch_conf = True, file_of("online_pitch_config")
    if cmvn_conf := file_of("cmvn_config"):
        layout.cmvn_conf, layout.cmvn_stats = cmvn_conf, file_of("global_cmvn_stats") or home / "global_cmvn.stats"
    layout.stated_subsampling = stated.frame_subsampling_factor
    if extractor_conf := file_of("ivector_extraction_config"):
        layout.other_files.append(extractor_conf)
        if os.path.isfile(extractor_conf):
            layout.extractor = read_extractor_conf(extractor_conf, home)
        else:  # the script's usual files, so that all that is missing can be listed
            layout.extractor = _find_extractor([home / "ivector_extractor", home / "conf"])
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
    layout = Layout(folder, "Kaldi x-vector folder", nnet_dir / "final.raw", is_speaker_model=True, is_online=False)
    places = [folder / "conf", nnet_dir]
    if top := _above_exp(nnet_dir):
        places.append(top / "conf")
    _find_features(layout, places)
    _find_xvector_extras(layout, nnet_dir, places)
    layout.extract_config = first_existing(nnet_dir / "extract.config")
    layout.max_chunk_size = _number_in(nnet_dir / "max_chunk_size", least=-1, most=MAX_ELEMENTS) or None
    layout.min_chunk_size = _number_in(nnet_dir / "min_chunk_size") or layout.min_chunk_size
    return layout


def _vosk_speaker(folder: Path) -> Layout:
    layout = Layout(folder, "Vosk speaker model", folder / "final.ext.raw", is_speaker_model=True, min_chunk_size=50)
    _find_features(layout, [folder])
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
