"""Sound that is not a file of its own: the output of a command or pipe, or one WAV of an archive."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import IO

from nnet import system
from nnet.errors import FormatError
from nnet.formats.io.files import open_input, split_offset

UNKNOWN_SIZE = 0x7F000000  # a program that writes to a pipe states this many bytes, or more, or 0


def read_riff(file: IO[bytes]) -> bytes:
    """One WAV of an archive."""
    header = file.read(8)
    if not header.startswith(b"RIFF"):
        raise FormatError("expected a WAV, which starts with RIFF")
    size = int.from_bytes(header[4:], "little")
    return header + file.read(size if 0 < size < UNKNOWN_SIZE else -1)


class Spool:
    """A temporary copy of the latest recording, so that its command runs once for all its segments."""

    def __init__(self) -> None:
        self._latest: tuple[str | Path, IO[bytes]] | None = None  # the location, and its copy

    def copy_of(self, location: str | Path) -> IO[bytes]:
        """A command's output, a pipe or a WAV of an archive, as a file that can seek."""
        latest = self._latest
        if latest is None or latest[0] != location:
            copy = tempfile.NamedTemporaryFile(prefix="nnet-audio-")  # noqa: SIM115
            with open_input(location) as file:
                if split_offset(location)[1]:
                    copy.write(read_riff(file))
                else:
                    shutil.copyfileobj(file, copy)
            copy.flush()
            latest = self._latest = location, copy
        return system.reopen_temporary(latest[1].name)
