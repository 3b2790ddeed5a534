"""Kaldi's phonetic decision tree, which gives the pdf of an HMM state in a context of phones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.formats.io.files import read_object, write_object
from nnet.formats.io.stream import Array, Reader, Writer
from nnet.formats.transitions import NO_PDF

_PDF_CLASS = -1  # the key of a question about the pdf class; any other key is a position in the context
_MAX_DEPTH = 400


class _Question(NamedTuple):
    key: int
    values: frozenset[int]
    yes: _TreeNode
    no: _TreeNode


class _Lookup(NamedTuple):
    key: int
    children: list[_TreeNode]  # by the key's value


_TreeNode: TypeAlias = _Question | _Lookup | int  # a leaf is a pdf


@dataclass(frozen=True)
class Tree:
    width: int  # phones in a context
    centre: int  # the position in the context of the phone itself
    root: _TreeNode

    @classmethod
    def of_tables(cls, pdfs: Mapping[int, Mapping[int, Array]]) -> Tree:
        """The tree that gives `pdfs[phone][pdf class][left, right]`. Tables of one column make a left-biphone tree."""
        by_phone: list[_TreeNode] = [NO_PDF] * (max(pdfs) + 1)
        for phone, by_class in pdfs.items():
            by_phone[phone] = _Lookup(_PDF_CLASS, [_questions(by_class[number], 0) for number in sorted(by_class)])
        looks_right = any(table.shape[1] > 1 for by_class in pdfs.values() for table in by_class.values())
        return cls(3 if looks_right else 2, 1, _Lookup(1, by_phone))

    def pdfs(self, lefts: Sequence[int], phone: int, rights: Sequence[int], pdf_class: int) -> Array:
        """The pdf of a phone between each of `lefts` and each of `rights`; NO_PDF where the tree has no answer.

        Phone 0 stands for the edge of the utterance. Positions beyond the two neighbours are taken to hold phone 0.
        """
        table = np.full((len(lefts), len(rights)), NO_PDF)
        neighbours = {self.centre - 1: (0, lefts), self.centre + 1: (1, rights)}  # by key: its axis, and its phones
        known = {_PDF_CLASS: pdf_class, self.centre: phone}
        # Each node that is still to visit, with the rows and the columns of the table that reach it.
        pending = [(self.root, [list(range(len(lefts))), list(range(len(rights)))])]
        while pending:
            node, cells = pending.pop()
            if isinstance(node, int):
                table[np.ix_(*cells)] = node
            elif node.key in known or node.key not in neighbours:
                pending.append((_child(node, known.get(node.key, 0)), cells))
            else:
                axis, phones = neighbours[node.key]
                parts: dict[int, tuple[_TreeNode, list[int]]] = {}  # the rows or columns that go to each child
                for place in cells[axis]:
                    child = _child(node, phones[place])
                    parts.setdefault(id(child), (child, []))[1].append(place)
                pending += [(child, [*cells[:axis], places, *cells[axis + 1 :]]) for child, places in parts.values()]
        return table


def _child(node: _Question | _Lookup, value: int) -> _TreeNode:
    if isinstance(node, _Question):
        return node.yes if value in node.values else node.no
    return node.children[value] if 0 <= value < len(node.children) else NO_PDF


def _questions(table: Array, key: int) -> _TreeNode:
    """A tree for a table of pdfs. A row is for a phone at position `key`, and a column for a right phone."""
    rows, row_of_phone = np.unique(table, axis=0, return_inverse=True)

    def among(first: int, end: int) -> _TreeNode:
        if end - first == 1:
            return _questions(rows[first], 2) if table.ndim == 2 else int(rows[first])
        middle = (first + end) // 2
        phones = np.flatnonzero((first <= row_of_phone) & (row_of_phone < middle))
        return _Question(key, frozenset(phones.tolist()), among(first, middle), among(middle, end))

    return among(0, len(rows))


def read_tree(rxfilename: str | Path) -> Tree:
    with read_object(rxfilename) as reader:
        if not reader.accept("ContextDependency"):
            raise reader.kind_error("a tree")
        width, centre = reader.read_int(), reader.read_int()
        if not 0 <= centre < width:
            raise reader.error(f"a context of {width} phones has no place {centre}")
        reader.expect("ToPdf")
        tree = Tree(width, centre, _read_node(reader, width, 0))
        reader.expect("EndContextDependency")
        return tree


def _read_node(reader: Reader, width: int, depth: int) -> _TreeNode:
    if depth > _MAX_DEPTH:
        raise reader.error(f"the tree is over {_MAX_DEPTH} questions deep")
    if reader.accept("NULL"):
        return NO_PDF
    if reader.accept("CE"):
        return reader.read_int()
    is_split = reader.accept("SE")
    if not is_split:
        reader.expect("TE")
    key = reader.read_int()
    if not _PDF_CLASS <= key < width:
        raise reader.error(f"the tree asks about place {key} in a context of {width} phones")
    if is_split:
        values = frozenset(reader.read_ints())
        reader.expect("{")
        split = _Question(key, values, _read_node(reader, width, depth + 1), _read_node(reader, width, depth + 1))
        reader.expect("}")
        return split
    size = _read_unsigned(reader)
    reader.expect("(")
    table = _Lookup(key, [_read_node(reader, width, depth + 1) for _ in range(size)])
    reader.expect(")")
    return table


def _read_unsigned(reader: Reader) -> int:
    """In binary, the size byte of an unsigned integer is negative."""
    if reader.binary and reader.skip_prefix(b"\xfc"):
        return int.from_bytes(reader.take(4, "a table's size"), "little")
    return reader.read_count("branches")


def write_tree(wxfilename: str | Path, tree: Tree) -> None:
    """Write a tree in Kaldi's text form."""
    with write_object(wxfilename, binary=False) as writer:
        writer.raw(f"ContextDependency {tree.width} {tree.centre} ToPdf ")
        _write_node(writer, tree.root)
        writer.raw("EndContextDependency\n")


def _write_node(writer: Writer, node: _TreeNode) -> None:
    if isinstance(node, int):
        writer.raw("NULL " if node == NO_PDF else f"CE {node} ")
    elif isinstance(node, _Question):
        writer.raw(f"SE {node.key} [ {' '.join(map(str, sorted(node.values)))} ]\n{{ ")
        _write_node(writer, node.yes)
        _write_node(writer, node.no)
        writer.raw("}\n")
    else:
        writer.raw(f"TE {node.key} {len(node.children)} ( ")
        for child in node.children:
            _write_node(writer, child)
        writer.raw(")\n")
