"""Tables read by key. Memory holds an index, and never the archive."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, cast, overload

from nnet.errors import FormatError, located
from nnet.formats.io.files import input_name
from nnet.formats.io.stream import Array
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.archive_index import ArchiveIndex
from nnet.formats.tables.archives import no_entries
from nnet.formats.tables.decoder import Decoder
from nnet.formats.tables.scripts import Entry, Loader, place_of, read_script
from nnet.formats.tables.specifiers import Specifier, parse_rspecifier
from nnet.formats.tables.values import ArrayKind, Shape, Value, require_finite, shape_of
from nnet.formats.text.quoting import name_lookalikes

if TYPE_CHECKING:
    from nnet.formats.chain_egs import ChainExample
    from nnet.formats.egs import Example
    from nnet.formats.fst import Fst

V = TypeVar("V")
D = TypeVar("D")


class RandomAccessTable(Generic[V]):
    """`table[key]`, `key in table`, `keys()` and `rows(key)`. It may be shared by threads.

    With `utt2spk`, a table of tokens, keys are utterances and the table itself is keyed by speaker.
    The other arguments are those of `read_table`.
    """

    # fmt: off
    @overload
    def __init__(self: RandomAccessTable[Array], rspecifier: str | Path, kind: ArrayKind = ...,
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[SparseMatrix], rspecifier: str | Path, kind: Literal["posterior"],
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[str], rspecifier: str | Path, kind: Literal["token"],
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[Example], rspecifier: str | Path, kind: Literal["example"],
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[ChainExample], rspecifier: str | Path, kind: Literal["chain"],
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[Fst], rspecifier: str | Path, kind: Literal["fst"],
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    @overload
    def __init__(self: RandomAccessTable[Any], rspecifier: str | Path, kind: str,
                 utt2spk: str | Path | None = ..., allow_pipes: bool | None = ..., finite: bool = ...) -> None: ...
    # fmt: on
    def __init__(
        self,
        rspecifier: str | Path,
        kind: str = "matrix",
        utt2spk: str | Path | None = None,
        allow_pipes: bool | None = None,
        finite: bool = True,
    ) -> None:
        specifier = parse_rspecifier(rspecifier)
        self.name = input_name(specifier.archive or specifier.script)
        self._decoder = decoder = Decoder(kind, self.name)
        self._guessed = kind == "auto"
        self._finite = finite
        self._lock = threading.Lock()
        self._speakers = _read_speakers(utt2spk, allow_pipes) if utt2spk else None
        self._index: _ScriptIndex | ArchiveIndex
        if specifier.script:
            self._index = _ScriptIndex(specifier, decoder, allow_pipes)
        else:
            self._index = ArchiveIndex(specifier, decoder)
        try:
            decoder.decide_kind()
        except FormatError:
            self._index.close(finish=False)
            raise

    @property
    def kind(self) -> str:
        """What the table holds. For `auto`, that is label, ints, posterior, matrix, vector or token."""
        return self._decoder.kind

    def require_unambiguous(self, columns: int) -> None:
        """Refuse targets that `auto` took for posteriors, if they also read as dense rows of this many columns."""
        self._decoder.require_unambiguous(columns)

    def __contains__(self, key: str) -> bool:
        stored = key if self._speakers is None else self._speakers.get(key)
        with self._lock:
            return stored is not None and self._index.has(stored)

    def __getitem__(self, key: str) -> V:
        with self._lock:
            stored = self._stored_key(key)
            value = self._index.read(stored)
        if self._finite:
            with located(f"{self.name}: key '{stored}'"):
                require_finite(value)
        return cast(V, value)

    @overload
    def get(self, key: str) -> V | None: ...
    @overload
    def get(self, key: str, default: D) -> V | D: ...
    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> list[str]:
        """All keys, in the table's order. A stream is read to its end."""
        with self._lock:
            keys = self._index.keys()
        if self._speakers is None:
            return keys
        present = set(keys)
        return [key for key, speaker in self._speakers.items() if speaker in present]

    def shape(self, key: str) -> Shape:
        """The shape of a value; for a binary matrix, from its header alone."""
        with self._lock:
            stored = self._stored_key(key)
            if self._guessed and self.kind == "posterior":  # the index may hold the shape of a dense row
                return shape_of(self._index.read(stored))
            return self._index.shape(stored)

    def rows(self, key: str) -> int:
        """The length of an array or posterior; 1 for any other value."""
        with self._lock:
            shape = self._index.shape(self._stored_key(key))
        return shape[0] if shape else 1

    def _stored_key(self, key: str) -> str:
        stored = key if self._speakers is None else self._speakers.get(key)
        if stored is None:
            raise FormatError(f"{self.name}: utt2spk has no speaker for '{name_lookalikes(key)}'")
        if not self._index.has(stored):
            whose = "" if stored == key else f", the speaker of '{key}'"
            raise FormatError(f"{self.name}: there is no key '{name_lookalikes(str(stored))}'{whose}")
        return stored

    def close(self) -> None:
        """Close the files. If a command gives the table, wait for it, and raise if it fails."""
        self._index.close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._index.close(finish=error_type is None)


def _read_speakers(utt2spk: str | Path, allow_pipes: bool | None) -> dict[str, str]:
    with RandomAccessTable(utt2spk, "token", allow_pipes=allow_pipes) as speakers:
        return {key: speakers[key] for key in speakers.keys()}  # noqa: SIM118


class _ScriptIndex:
    """The lines of a script, by key."""

    def __init__(self, specifier: Specifier, decoder: Decoder, allow_pipes: bool | None) -> None:
        self._script = specifier.script
        self._permissive = "p" in specifier.options
        self._loader = Loader(decoder)
        self._entries: dict[str, Entry] = {}
        self._shapes: dict[str, Shape] = {}
        for entry in read_script(self._script, allow_pipes, of_values=True):
            if entry.key in self._entries:
                raise FormatError(f"{place_of(self._script, entry)} occurs twice")
            self._entries[entry.key] = entry
        if not self._entries:
            raise no_entries(input_name(self._script))
        for key in self._entries:  # look at values until the decoder knows their kind
            if decoder.knows_kind:
                break
            with suppress(FormatError):  # a bad value is reported when its key is asked for
                self.shape(key)

    def has(self, key: str) -> bool:
        if self._permissive and key in self._entries:
            try:
                self.shape(key)
            except FormatError as error:
                logging.getLogger("nnet").warning("%s (skipped)", error)
                del self._entries[key]
        return key in self._entries

    def keys(self) -> list[str]:
        return [key for key in list(self._entries) if self.has(key)]

    def shape(self, key: str) -> Shape:
        if key not in self._shapes:
            with located(place_of(self._script, self._entries[key])):
                self._shapes[key] = self._loader.shape(self._entries[key])
        return self._shapes[key]

    def read(self, key: str) -> Value:
        with located(place_of(self._script, self._entries[key])):
            return self._loader.read(self._entries[key])

    def close(self, finish: bool) -> None:
        self._loader.close()
