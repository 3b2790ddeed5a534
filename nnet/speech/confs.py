"""Files of settings, such as mfcc.conf. They are data: they hold one kind of option, and a path is never a command."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from nnet.errors import ConfigError, located
from nnet.formats.text.settings import keywords_of, read_settings
from nnet.options import Options

AnyOptions = TypeVar("AnyOptions", bound=Options)

_SUBFOLDERS = ("conf", "ivector_extractor")  # that prepare_online_decoding.sh makes


def read_keywords(conf: Path | None, *classes: type[Options]) -> dict[str, Any]:
    """The options of these classes that a conf sets, if there is a conf."""
    return keywords_of(read_settings(conf), *classes) if conf else {}


def among(keywords: Mapping[str, Any], kind: type[Options]) -> dict[str, Any]:
    """The keywords that are options of this class."""
    return {name: value for name, value in keywords.items() if name in kind.declared()}


def read_options(kind: type[AnyOptions], conf: Path | None, overrides: Mapping[str, Any] | None = None) -> AnyOptions:
    """From a conf, if there is one. Those of `overrides` that are options of this class come before it."""
    with located(str(conf or "")):
        return kind(**{**read_keywords(conf, kind), **among(overrides or {}, kind)})


def refuse_other_types(keywords: Iterable[str], feature_type: str, types: Mapping[str, type[Options]]) -> None:
    """A keyword of another type of features would be ignored in silence."""
    declared = {name: each for kind in types.values() for name, each in kind.declared().items()}
    for name in keywords:
        if name in declared and name not in types[feature_type].declared():
            raise ConfigError(f"--{declared[name].flag} is no option of {feature_type} features")


def first_existing(*paths: Path) -> Path | None:
    """`Path.exists` would raise for a name from a conf that is too long, or out of reach."""
    return next(filter(os.path.exists, paths), None)


def named_by_conf(written: Path, conf: Path) -> Path:
    """The file as Kaldi would find it; failing that, where it is if the conf's folder has moved."""
    home = conf.absolute().parent
    return first_existing(written, relocated(written, home.parent if home.name == "conf" else home)) or written


def relocated(written: Path, folder: Path) -> Path:
    """Where a file is now that a conf names by its path on the machine that made the folder.

    The folder's own file comes first, so that a copy of a folder never reads the original's.
    """
    parts = PurePosixPath(written.as_posix().lstrip("/")).parts or (".",)
    shortest = 2 if len(parts) > 1 and parts[-2] in _SUBFOLDERS else 1
    endings = [folder.joinpath(*parts[-length:]) for length in range(shortest, len(parts) + 1)]
    return first_existing(*reversed(endings), written) or endings[0]
