"""Splitting a word that a model lacks into pieces that it has, where the pieces are what is spoken.

That is so in scripts that write syllables or have no spaces, and at an apostrophe (l'usine is l' and usine). It is not
so between the letters of an alphabet: Theresa does not sound like "there" and "sa".
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable

_HANGUL = "\u1100-\u11ff\u3130-\u318f\uac00-\ud7af"
# Thai, Lao and Tibetan; Myanmar; Khmer; kana; the Han characters; half-width kana.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
_UNSPACED += "\U00020000-\U000323af"

UNSPACED_SCRIPT = re.compile(f"[{_UNSPACED}]")
_DIVISIBLE = re.compile(f"[{_HANGUL}{_UNSPACED}'\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}]")
_SPACE_BETWEEN_PIECES = re.compile(f"(?<={_DIVISIBLE.pattern}) | (?={_DIVISIBLE.pattern})")
_MOST_PARTS = 24  # in one piece; this keeps the work linear in a long text without spaces


def split_into_pieces(text: str, is_known: Callable[[str], bool]) -> list[str]:
    """Pieces that add up to `text`, with the fewest characters in unknown pieces, and then the fewest pieces."""
    cuts = [0, *(place for place in range(1, len(text)) if _may_cut(text[place - 1], text[place])), len(text)]
    best = [(0, 0, 0)]  # for each cut: the unknown characters and the pieces before it, and the cut before the last
    for last in range(1, len(cuts)):
        choices = []
        for first in range(max(last - _MOST_PARTS, 0), last):
            piece = text[cuts[first] : cuts[last]]
            unknown, count, _ = best[first]
            choices.append((unknown + (0 if is_known(piece) else len(piece)), count + 1, -first))
        unknown, count, minus_first = min(choices)  # in a tie, the earlier pieces are the longer
        best.append((unknown, count, -minus_first))

    pieces, last = [], len(cuts) - 1
    while last:
        first = best[last][2]
        pieces.append(text[cuts[first] : cuts[last]])
        last = first
    return pieces[::-1]


def join_pieces(words: Iterable[str]) -> list[str]:
    """The words, with those joined that may be pieces of one. The reverse of splitting, as far as can be told."""
    return _SPACE_BETWEEN_PIECES.sub("", " ".join(words)).split()


def _may_cut(left: str, right: str) -> bool:
    return bool(_DIVISIBLE.search(left + right)) and not unicodedata.category(right).startswith("M")
