"""Running the user's own code, which `--import` names. Its component classes register themselves."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from nnet.errors import ConfigError, NnetError, suggest
from nnet.formats.io.jobs import note_input

_modules: list[ModuleType] = []  # those of the program that is running


def import_all(names: Iterable[str | Path]) -> None:
    """A Path is a file, and a string is the name of a module."""
    _modules.clear()
    for name in names:
        try:
            _modules.append(_import_file(name.resolve()) if isinstance(name, Path) else importlib.import_module(name))
        except Exception as cause:
            reason = str(cause) if isinstance(cause, NnetError) else f"{type(cause).__name__}: {cause}"
            raise ConfigError(f"--import={name}: {reason} (--verbose=1 shows where)") from cause


def imported_name(name: str) -> Any:
    """What the user's code defines under this name. Of two definitions, the later one counts."""
    defined = {key: value for module in _modules for key, value in vars(module).items()}
    if name in defined:
        return defined[name]
    if not _modules:
        raise ConfigError(f"'{name}' is not defined; give the Python file that defines it as --import=FILE")
    raise ConfigError(f"no file of --import defines '{name}'{suggest(name, defined)}")


def _import_file(path: Path) -> ModuleType:
    note_input(path)
    source = path.read_bytes()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        exec(loader.source_to_code(source, str(path)), vars(module))  # this leaves no __pycache__ beside the file
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_name(path: Path) -> str:
    """swish.py is `swish`, so that other processes can unpickle its classes. But json.py must not replace `json`."""
    importlib.invalidate_caches()
    if "." not in path.stem and path.stem != "__main__":
        found = importlib.util.find_spec(path.stem)
        if found and found.origin and Path(found.origin).resolve() == path:
            return path.stem
    return f"nnet_import_{zlib.crc32(bytes(path)):08x}"
