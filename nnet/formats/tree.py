"""Kaldi's phonetic decision tree, which gives the pdf of an HMM state in a context of phones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnet.formats.io.files import read_object, write_object
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.transitions import NO_PDF

_PDF_CLASS = -1  # the key that asks about the pdf class; the others are places in the context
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
    centre: int  # the place in it of the phone itself
    root: _TreeNode

    @classmethod
    def of_biphones(cls, pdfs: Mapping[int, Sequence[Sequence[int]]]) -> Tree:
        """From `pdfs[phone][left phone][pdf class]`."""
        by_phone: list[_TreeNode] = [NO_PDF] * (max(pdfs) + 1)
        for phone, by_left in pdfs.items():
            by_phone[phone] = _Lookup(0, [_Lookup(_PDF_CLASS, list(by_class)) for by_class in by_left])
        return cls(2, 1, _Lookup(1, by_phone))

    def pdf(self, context: Sequence[int], pdf_class: int) -> int:
        """NO_PDF if the tree has no answer. Phone 0 stands for the edge of the utterance."""
        node = self.root
        while not isinstance(node, int):
            value = pdf_class if node.key == _PDF_CLASS else context[node.key]
            if isinstance(node, _Question):
                node = node.yes if value in node.values else node.no
            else:
                node = node.children[value] if 0 <= value < len(node.children) else NO_PDF
        return node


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
    """As text."""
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
