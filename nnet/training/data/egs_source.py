"""Archives of egs as the data of a run: shuffled, merged and shifted anew in each epoch.

A first reading notes where each example starts, and its shape. After that an example is read only for its minibatch, so
memory holds few egs, a run resumes at once, and an MPI rank reads only its own.
"""

from __future__ import annotations

import glob
import hashlib
import os
import tempfile
from array import array
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnet.errors import FormatError, NnetError, located
from nnet.formats.io.files import input_name, is_input_command, open_input
from nnet.formats.io.stream import Reader, encode
from nnet.formats.tables.archives import no_entries, walk
from nnet.formats.tables.decoder import Decoder
from nnet.formats.tables.specifiers import TABLE_PREFIX, parse_rspecifier
from nnet.formats.tables.table import TableWriter, read_table
from nnet.formats.text.quoting import shown
from nnet.progress import Progress
from nnet.training.data.egs import EgsFormat
from nnet.training.data.minibatch import Minibatch
from nnet.training.options import TrainOptions

EgsNames: TypeAlias = str | Path | Sequence[str | Path]  # tables or files, whose names may have wildcards

_DIGESTED = 1 << 16  # bytes at the start of each archive


class EgsBatch(NamedTuple):
    examples: np.ndarray  # their numbers
    epoch: int


class _Archive(NamedTuple):
    name: str  # for messages
    path: Path  # a regular file
    is_permissive: bool


class _Shape(NamedTuple):
    first_example: int
    per_minibatch: int


class EgsSource:
    """With `shifts`, the format may shift each minibatch's frames. Temporary files last as long as `stack`."""

    def __init__(
        self,
        names: EgsNames,
        egs_format: EgsFormat[Any],
        options: TrainOptions,
        stack: ExitStack,
        allow_pipes: bool | None = None,
        shifts: bool = True,
    ) -> None:
        self._format, self._options, self._shifts = egs_format, options, shifts
        self._archives = [_as_archive(table, egs_format.kind, stack, allow_pipes) for table in _expanded(names)]
        self._offsets = array("q")  # of each example in its archive
        self._shape_numbers = array("i")  # of each example
        self._sizes = array("i")  # of each example, in KiB
        self._starts = [0]  # the number of each archive's first example, and then the number of all
        self._shapes: list[_Shape] = []
        self._digest = hashlib.sha256()
        known: dict[Hashable, int] = {}
        with Progress("indexing", "egs") as progress:
            for archive in self._archives:
                self._index(archive, known, progress)

    def _index(self, archive: _Archive, known_shapes: dict[Hashable, int], progress: Progress) -> None:
        with open_input(archive.path) as file:
            self._digest.update(file.read(_DIGESTED))
            file.seek(0)
            reader, offset = Reader(file, archive.name, False), 0
            for key, example in walk(reader, Decoder(self._format.kind, archive.name).read, archive.is_permissive):
                with located(f"{archive.name}: key '{key}'"):
                    number = known_shapes.setdefault(self._format.shape(example), len(known_shapes))
                    if number == len(self._shapes):
                        sequences = max(1, self._format.sequences(example))
                        self._shapes.append(
                            _Shape(len(self._offsets), max(1, self._options.minibatch_size // sequences))
                        )
                self._shape_numbers.append(number)
                self._offsets.append(offset)
                self._sizes.append((reader.offset - offset) // 1024 + 1)
                self._digest.update(encode(f"{key} {offset} "))
                offset = reader.offset
                progress.advance()
        if len(self._offsets) == self._starts[-1]:
            raise no_entries(archive.name)
        self._starts.append(len(self._offsets))

    def digest(self) -> str:
        """A quick digest: of the keys and sizes, and of each archive's first examples."""
        return self._digest.hexdigest()

    def contents(self) -> dict[str, str]:
        """A digest of every byte of the archives."""
        digest = hashlib.sha256()
        for archive in self._archives:
            with open_input(archive.path) as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
        return {"egs": digest.hexdigest()}

    def cost(self, batch: EgsBatch) -> int:
        return len(batch.examples) * self._sizes[batch.examples[0]]

    def samples(self) -> Iterator[Minibatch]:
        """One example of each shape."""
        for shape in self._shapes:
            yield self.minibatch(EgsBatch(np.array([shape.first_example]), 0))

    def epoch(self, number: int) -> list[EgsBatch]:
        """As from nnet3-shuffle-egs and nnet3-merge-egs: a minibatch is due when its last example has come."""
        order = self._shuffled(np.random.default_rng([self._options.srand % 2**64, number]))
        shapes = np.asarray(self._shape_numbers)[order]
        places_by_shape = np.split(shapes.argsort(kind="stable"), np.bincount(shapes).cumsum()[:-1])
        groups = [
            places[start : start + shape.per_minibatch]
            for shape, places in zip(self._shapes, places_by_shape)
            for start in range(0, len(places), shape.per_minibatch)
        ]
        return [EgsBatch(order[places], number) for places in sorted(groups, key=lambda places: places[-1])]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """The archives in a random order. No example then moves further than the buffer's size, so reads stay near."""
        archives = rng.permutation(len(self._archives))
        order = np.concatenate([np.arange(self._starts[each], self._starts[each + 1]) for each in archives])
        places = np.arange(len(order)) + rng.uniform(0, self._options.shuffle_buffer_size, len(order))
        return order[places.argsort()]

    def minibatch(self, batch: EgsBatch) -> Minibatch:
        archives = (np.searchsorted(self._starts, batch.examples, "right") - 1).tolist()
        places, examples = zip(*self._read(archives, batch.examples.tolist()))
        shift = self._format.frame_shift(examples[0], batch.epoch, archives[0]) if self._shifts else 0
        try:
            minibatch = self._format.merge(examples, shift)
        except NnetError:
            for place, example in zip(places, examples):  # find the one to blame
                with located(place):
                    self._format.merge([example], shift)
            with located(places[0]):
                raise
        minibatch.place = places[0] if len(places) == 1 else f"{places[0]} and {len(places) - 1} more"
        return minibatch

    def _read(self, archives: list[int], numbers: list[int]) -> list[tuple[str, object]]:
        """The examples with these numbers, each after its place. Each of their archives is opened once."""
        found = {}
        for archive in set(archives):
            name, path, _ = self._archives[archive]
            with open_input(path) as file:
                reader, decoder = Reader(file, name, False), Decoder(self._format.kind, name)
                for number in sorted(number for number, its in zip(numbers, archives) if its == archive):
                    reader.seek(self._offsets[number])
                    entry = next(walk(reader, decoder.read, False), None)
                    if entry is None:
                        raise FormatError(f"{name}: it has been cut short since the run began")
                    found[number] = f"{name}: key '{entry[0]}'", entry[1]
        return [found[number] for number in numbers]


def _expanded(names: EgsNames) -> Iterator[str | Path]:
    """A table for each file that the names match. What a wildcard finds is a file, whatever its name looks like."""
    for each in [names] if isinstance(names, str | Path) else names:
        given = TABLE_PREFIX.match(each) if isinstance(each, str) else None
        name = str(each)[given.end() if given else 0 :]
        prefix = given[0] if given else "scp:" if name.endswith(".scp") else "ark:"
        if isinstance(each, str) and (is_input_command(name) or name == "-"):
            yield prefix + name
            continue
        for file in _matching(name):
            if not (is_input_command(file) or file == "-"):
                yield prefix + file
            elif "ark" in prefix:
                yield Path(file)
            else:
                raise FormatError(f"{name}: it matches {shown(file)}, which cannot be an scp file's name; rename it")


def _matching(name: str) -> list[str]:
    """The files that a name with wildcards matches, in the order 1, 2, 10."""
    if os.path.exists(name) or glob.escape(name) == name:
        return [name]
    folder, pattern = os.path.split(name)
    files = glob.glob(os.path.join(glob.escape(folder) if os.path.isdir(folder) else folder, pattern))
    if not files:
        raise FormatError(f"{name}: no file matches")
    return sorted(files, key=lambda file: (len(file), file))


def _as_archive(rspecifier: str | Path, kind: str, stack: ExitStack, allow_pipes: bool | None) -> _Archive:
    """The egs of a pipe, a compressed file or an scp file are first copied to a temporary archive."""
    archive, script, options = parse_rspecifier(rspecifier)
    name = input_name(archive or script)
    if os.path.isfile(archive):
        with open_input(archive) as file:
            if Reader(file, name, False).size is not None:
                return _Archive(name, Path(archive), "p" in options)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnet-egs-")), "egs.ark")
    with TableWriter(path, kind) as copy:
        for key, example in read_table(rspecifier, kind, allow_pipes, finite=False):
            copy[key] = example
    return _Archive(name, path, False)
