"""The folder that fine-tuning writes: a whole model folder, with the run's own files in finetune/."""

from __future__ import annotations

import csv
import io
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnet.errors import ConfigError, FormatError
from nnet.formats.io.files import open_input, open_output, read_text, reporting
from nnet.formats.io.stream import encode
from nnet.network import Network

_RUN = "finetune"


class OutFolder:
    def __init__(self, path: Path, model_dir: Path) -> None:
        self.path, self.run, self._model_dir = path, path / _RUN, model_dir

    def check(self) -> None:
        """Nothing of the original, and nothing of the user's, may be overwritten."""
        out, original = self.path.resolve(), self._model_dir.resolve()
        if out.is_relative_to(original) or original.is_relative_to(out):
            raise ConfigError(f"{self.path}: it overlaps {self._model_dir}, which is never changed; choose another")
        with reporting(str(self.path), "write"):
            if self.path.exists() and not self.run.is_dir() and any(self.path.iterdir()):
                raise ConfigError(f"{self.path}: it holds files that are not from fine-tuning; choose a new folder")

    def create(self) -> None:
        with reporting(str(self.path), "write"):
            self.run.mkdir(parents=True, exist_ok=True)

    def write_model(self, network: Network, original_file: Path) -> None:
        """Copy all the rest of the original folder, following links. The network comes last, and completes it."""
        for folder, subfolders, names in os.walk(self._model_dir, followlinks=True):
            if Path(folder) == self._model_dir and _RUN in subfolders:
                subfolders.remove(_RUN)  # the original was itself fine-tuned
            for source in (Path(folder, name) for name in names):
                if source.is_file() and source != original_file:
                    with open_input(source) as file, open_output(self._counterpart(source)) as copy:
                        shutil.copyfileobj(file, copy)
        network.write(self._counterpart(original_file))

    def _counterpart(self, source: Path) -> Path:
        path = self.path / source.relative_to(self._model_dir)
        with reporting(str(path), "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():  # it could lead back to the original
                path.unlink()
        return path

    def write_table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> Path:
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t", lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(_as_plain_cell, row) for row in rows)
        with open_output(self.run / name) as file:
            file.write(encode(text.getvalue()))
        return self.run / name

    def read_table(self, name: str, header: Sequence[str]) -> list[list[str]]:
        """The rows that `write_table` wrote under this header. The user may have opened and saved it since."""
        path = self.run / name
        try:
            rows = [row for row in csv.reader(io.StringIO(read_text(path), newline=None), delimiter="\t") if row]
        except csv.Error as cause:
            raise FormatError(f"{path}: {cause}; delete it to have it made again") from None
        if rows[:1] != [list(header)] or any(len(row) != len(header) for row in rows):
            raise FormatError(f"{path}: expected the columns {', '.join(header)}; delete it to have it made again")
        return rows[1:]


def _as_plain_cell(value: str | float) -> str | float:
    """A spreadsheet would take text that starts with one of these signs for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value
