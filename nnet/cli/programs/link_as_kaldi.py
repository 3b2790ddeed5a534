"""Make links to nnet's programs under the names of Kaldi's, so that Kaldi's scripts run them.

nnet link-as-kaldi nnet-bin
export PATH=$PWD/nnet-bin:$PATH    # at the end of the recipe's path.sh

The links run this Python and this copy of nnet, whatever the PATH is then. Make them again if either moves.
"""

from __future__ import annotations

import logging
import os
import shlex
import sys
from pathlib import Path

import nnet
from nnet.cli.parsing.flags import Flags
from nnet.cli.programs import NAMESAKES
from nnet.errors import ConfigError
from nnet.formats.io.files import open_output
from nnet.system import WINDOWS

# Every link leads to this script, which passes on the name that it was called by.
_LAUNCHER = ".nnet-launcher"
_HEADING = "#!/bin/sh\n# Written by `nnet link-as-kaldi`.\n"
_START = """
import sys
root = sys.argv.pop(1)
if root not in sys.path:
    sys.path.insert(0, root)
from nnet.cli import main
sys.exit(main(sys.argv[1:]))
"""


def main(argv: list[str]) -> None:
    flags = Flags("nnet link-as-kaldi", __doc__)
    flags.argument("folder", "where the links go; it is made if need be")
    folder = Path(flags.parse(argv).folder)

    if WINDOWS:
        raise ConfigError("Kaldi's scripts need a Unix shell; on Windows, install nnet and make the links inside WSL")
    if taken := _names_in_the_way(folder):
        raise ConfigError(f"{folder} already holds {', '.join(taken)}; nothing was changed, so choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    _write_launcher(folder / _LAUNCHER)
    for name in NAMESAKES:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(_LAUNCHER)
    logging.getLogger("nnet").info(
        "Linked %d programs; put %s before Kaldi's folders on the PATH", len(NAMESAKES), folder.absolute()
    )


def _names_in_the_way(folder: Path) -> list[str]:
    """The files that the links would replace, other than those of an earlier run."""
    return [name for name in (*NAMESAKES, _LAUNCHER) if os.path.lexists(folder / name) and not _is_ours(folder / name)]


def _is_ours(path: Path) -> bool:
    if path.is_symlink():
        return path.name in NAMESAKES and os.readlink(path) == _LAUNCHER
    return path.name == _LAUNCHER and path.is_file() and path.read_bytes().startswith(_HEADING.encode())


def _write_launcher(path: Path) -> None:
    root = Path(nnet.__file__).absolute().parents[1]  # a checkout, or site-packages
    command = shlex.join([sys.executable, "-P", "-c", _START, str(root)])  # -P: import nothing from the working folder
    with open_output(path) as file:
        file.write(os.fsencode(f'{_HEADING}exec {command} "${{0##*/}}" "$@"\n'))
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
