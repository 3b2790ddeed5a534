"""The header that starts every binary OpenFst file, and symbol tables. Numbers are raw and little-endian."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from nnet.errors import FormatError
from nnet.formats.io.files import FileOrName, input_name, numbered_lines, read_text
from nnet.formats.io.kinds import FST_MAGIC
from nnet.formats.io.stream import Reader, Writer, decode, encode
from nnet.formats.text.quoting import shown
from nnet.limits import MAX_TOKEN

Symbols = dict[int, str]  # label -> its name

NO_STATE = -1
PLAIN_HEADER_END = struct.Struct("<8xqqq")  # after the properties: start, states, arcs

_SYMBOLS_MAGIC = struct.pack("<i", 2125658996)
_NUMBERS = struct.Struct("<iiQqqq")  # version, flags, properties, start, states, arcs
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4  # the flags
_ARRAY_LAYOUTS = ("const", "compact_acceptor")
_VERSION = 2
_ALIGNMENT = 16


class FstHeader(NamedTuple):
    layout: str  # OpenFst's "FST type", such as vector or const
    start: int
    num_states: int  # NO_STATE if the writer did not know it; the states then run to the end of the file
    num_arcs: int  # the vector layout leaves this out
    properties: int  # bits for what is known to hold, such as "sorted by input label"
    aligned: bool = False  # whether each array starts at a multiple of 16 bytes
    input_symbols: Symbols | None = None
    output_symbols: Symbols | None = None


def read_fst_header(reader: Reader) -> FstHeader:
    """The header and the symbol tables. The body, which depends on the layout, comes next."""
    if not reader.skip_prefix(FST_MAGIC):
        raise reader.kind_error("a binary FST")
    reader.binary = True  # an FST file lacks Kaldi's mark for that
    layout, arc_type = _read_string(reader), _read_string(reader)
    if arc_type != "standard":
        raise reader.error(f"the FST's arcs are of type {shown(arc_type)}, and only 'standard' arcs can be read")
    version, flags, properties, start, num_states, num_arcs = _NUMBERS.unpack(reader.take(_NUMBERS.size, "an FST"))
    fewest_states = 0 if layout in _ARRAY_LAYOUTS else NO_STATE
    if not (fewest_states <= num_states < 1 << 31 and num_arcs >= 0):
        raise reader.error(f"the FST's header is damaged: it gives {num_states} states and {num_arcs} arcs")
    input_symbols = _read_symbols(reader) if flags & _HAS_INPUT_SYMBOLS else None
    output_symbols = _read_symbols(reader) if flags & _HAS_OUTPUT_SYMBOLS else None
    always_aligned = version == 1 and layout in _ARRAY_LAYOUTS  # from before there was a flag
    aligned = always_aligned or bool(flags & _IS_ALIGNED)
    return FstHeader(layout, start, num_states, num_arcs, properties, aligned, input_symbols, output_symbols)


def skip_padding(reader: Reader, header: FstHeader) -> None:
    """Move to where the next array of the body starts."""
    if header.aligned:
        reader.take(-reader.offset % _ALIGNMENT, "an FST")


def plain_header_start(layout: str) -> bytes:
    """The bytes that start the header of an FST with no symbols and no alignment. `PLAIN_HEADER_END` follows them."""
    return FST_MAGIC + _packed_string(layout) + _packed_string("standard") + struct.pack("<ii", _VERSION, 0)


def _read_string(reader: Reader) -> str:
    size = int.from_bytes(reader.take(4, "an FST"), "little")
    if size > MAX_TOKEN:
        raise reader.error(f"a name in the FST has {size} bytes: the file is damaged")
    return decode(reader.take(size, "an FST"))


def _read_symbols(reader: Reader) -> Symbols:
    if not reader.skip_prefix(_SYMBOLS_MAGIC):
        raise reader.error("the FST's symbol table is missing: the file is truncated or damaged")
    _read_string(reader)  # the table's name
    _next_free_label, count = struct.unpack("<QQ", reader.take(16, "a symbol table"))
    reader.require(12 * count, f"a table of {count} symbols")
    symbols = {}
    for _ in range(count):
        name = _read_string(reader)
        symbols[int.from_bytes(reader.take(8, "a symbol table"), "little", signed=True)] = name
    return symbols


def read_symbol_file(rxfilename: FileOrName) -> Symbols:
    """A text such as words.txt, with a name and its label on each line."""
    symbols = {}
    for number, line in numbered_lines(read_text(rxfilename)):
        # Only spaces and tabs part the two: a word may hold other white space, such as a no-break space.
        if entry := re.fullmatch(r"[ \t]*([^ \t]+)[ \t]+([0-9]{1,10})[ \t]*", line):
            symbols[int(entry[2])] = entry[1]
        elif line.strip():
            place = f"{input_name(rxfilename)}: line {number}"
            raise FormatError(f"{place}: expected a symbol and its number, found {shown(line)}")
    if not symbols:
        raise FormatError(f"{input_name(rxfilename)}: the table of symbols is empty")
    return symbols


def write_fst_header(writer: Writer, header: FstHeader) -> None:
    """The header and the symbol tables, for a body that is not aligned."""
    flags, tables = 0, b""
    for flag, symbols in (_HAS_INPUT_SYMBOLS, header.input_symbols), (_HAS_OUTPUT_SYMBOLS, header.output_symbols):
        if symbols is not None:
            flags |= flag
            tables += _packed_symbols(symbols)
    numbers = _NUMBERS.pack(_VERSION, flags, header.properties, header.start, header.num_states, header.num_arcs)
    writer.file.write(FST_MAGIC + _packed_string(header.layout) + _packed_string("standard") + numbers + tables)


def _packed_string(text: str) -> bytes:
    data = encode(text)
    return struct.pack("<i", len(data)) + data


def _packed_symbols(symbols: Symbols) -> bytes:
    next_free_label = max(symbols, default=-1) + 1
    head = _SYMBOLS_MAGIC + _packed_string("symbols") + struct.pack("<qq", next_free_label, len(symbols))
    return head + b"".join(_packed_string(name) + struct.pack("<q", label) for label, name in symbols.items())
