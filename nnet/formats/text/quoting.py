"""Quoting a user's text in a message, so that what is wrong with it can be seen."""

from __future__ import annotations

import re
import unicodedata

_LONGEST = 60  # characters in a quotation
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_CATEGORIES = ("Zs", "Zl", "Zp", "Cf", "Pd", "Pi", "Pf")  # spaces, invisible marks, dashes and quotes
_OTHERS = "\N{MINUS SIGN}\N{PRIME}\N{DOUBLE PRIME}\N{ACUTE ACCENT}\N{DOUBLE LOW-9 QUOTATION MARK}\N{IDEOGRAPHIC COMMA}"


def name_lookalikes(text: str) -> str:
    """Spell out each character that is invisible or passes for an ASCII one, as in `<U+2212 MINUS SIGN>1`.

    Word processors and web pages put these into what is copied from them. Words in other scripts stay as they are.
    """

    def named(match: re.Match[str]) -> str:
        character, neighbours = match[0], text[max(match.start() - 1, 0) : match.end() + 1]
        if not _is_lookalike(character, neighbours):
            return character
        return f"<U+{ord(character):04X} {unicodedata.name(character, 'UNNAMED')}>"

    return _NOT_ASCII.sub(named, text)


def _is_lookalike(character: str, neighbours: str) -> bool:
    if character in _OTHERS or unicodedata.category(character) in _CATEGORIES:
        return True
    if unicodedata.name(character, "").startswith(("CYRILLIC", "GREEK")):
        return bool(re.search("[A-Za-z]", neighbours))  # a stray letter in a Latin word
    return unicodedata.normalize("NFKC", character).isascii()  # full-width forms, ligatures and the like


def shown(text: str | bytes | bytearray) -> str:
    """A short, printable quotation of input that may be garbage."""
    if not isinstance(text, str):
        text = text[: 4 * _LONGEST].decode(errors="replace")
    if len(text) > _LONGEST:
        text = text[:_LONGEST] + "..."
    return repr(name_lookalikes(text))
