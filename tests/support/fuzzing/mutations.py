"""Seeded damage to the bytes of a file."""

import re
from functools import lru_cache

NUMBERS = [b"0", b"-1", b"1", b"2", b"3", b"1000", b"1e30", b"nan", b"inf", b"2147483647", b"-2147483648", b"9" * 30]
RAW_NUMBERS = [number.to_bytes(4, "little", signed=True) for number in (0, -1, 1, 2, 7, 1000, 2**31 - 1, -(2**31))]
MARKS = [bytes([byte]) for byte in b"(),[]='\"\n\r\t \0\xff#<|:;/.-@*"]
PHRASES = [b"Offset(", b"IfDefined(", b" |\n", b"\xef\xbb\xbf", "\N{SUPERSCRIPT TWO}".encode(), b"x" * 300, b"9" * 5000]
INSERTIONS = MARKS + PHRASES

_NUMBER = re.compile(rb"(?<![^ \t\n=(,:@\[])-?\d[\d.]*|(?<=\x04)....", re.DOTALL)
_WORD = re.compile(rb"[A-Za-z][\w.-]+")


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        data = rng.choice(_MUTATIONS)(data, rng)
    return data


def with_a_changed_value(value, rng):
    """For nested maps and lists, such as a checkpoint's."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = with_a_changed_value(value[key], rng)
        return value
    return mutated(value, rng) if isinstance(value, bytes) else rng.choice([None, -1, 0, 2**40, 1e300, "x", [], {}])


def _place(data, rng):
    """Headers say the most, so the start of a file is drawn more often."""
    return rng.randrange(min(len(data), rng.choice([64, len(data), len(data)])) + 1)


def _replaced(data, start, length, new):
    return data[:start] + new + data[start + length :]


@lru_cache(maxsize=1024)
def _spans(pattern, data):
    return [match.span() for match in pattern.finditer(data)]


def _cut_short(data, rng):
    return data[: _place(data, rng)]


def _drop_bytes(data, rng):
    return _replaced(data, _place(data, rng), rng.choice([1, 1, 4, 30]), b"")


def _garble_bytes(data, rng):
    length = rng.choice([1, 1, 4, 30])
    return _replaced(data, _place(data, rng), length, rng.randbytes(length))


def _insert(data, rng):
    return _replaced(data, _place(data, rng), 0, rng.choice(INSERTIONS))


def _write_raw_number(data, rng):
    """In an FST or a sound file, no size byte shows where a number is."""
    return _replaced(data, _place(data, rng), 4, rng.choice(RAW_NUMBERS))


def _repeat_line(data, rng):
    lines = data.split(b"\n")
    lines[rng.randrange(len(lines))] = rng.choice(lines)
    return b"\n".join(lines)


def _change_word(data, rng):
    if not (words := _spans(_WORD, data)):
        return _insert(data, rng)
    start, end = rng.choice(words)
    other_word = data[slice(*rng.choice(words))]
    return _replaced(data, start, end - start, rng.choice([other_word, other_word, other_word, b""]))


def _change_number(data, rng):
    if not (numbers := _spans(_NUMBER, data)):
        return _change_word(data, rng)
    start, end = rng.choice(numbers)
    is_binary = data[start - 1] == 4
    return _replaced(data, start, end - start, rng.choice(RAW_NUMBERS if is_binary else NUMBERS))


_MUTATIONS = [
    _cut_short,
    _drop_bytes,
    _garble_bytes,
    _insert,
    _insert,
    _write_raw_number,
    _repeat_line,
    _change_word,
    _change_number,
    _change_number,
    _change_number,
]
