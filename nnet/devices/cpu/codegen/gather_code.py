"""Sums of selected rows or columns, as LLVM IR."""

from __future__ import annotations

from functools import partial

from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.host import Host

ARGUMENTS = "9qd"  # columns, add, starts, indices, owners, out, its stride, source, its stride, scale


def gather_source(axis: int, host: Host) -> str:
    writer = _GatherWriter(host)
    sum_selected = writer.sum_columns if axis else writer.sum_rows
    with writer.e.loop("%begin", "%end") as row:
        sum_selected(row)
    return writer.e.source()


class _GatherWriter:
    def __init__(self, host: Host) -> None:
        e = self.e = Emitter(host)
        self.cols = e.argument()
        self.add = e.less(0, e.argument())
        self.starts, self.indices, self.owners = (e.argument("ptr") for _ in range(3))
        self.out, self.out_stride = e.argument("ptr"), e.argument()
        self.source, self.source_stride = e.argument("ptr"), e.argument()
        self.scale = e.argument("double")

    def start_row(self, row: str) -> str:
        """The address of a row of the result, ready to be added to."""
        e = self.e
        out = e.row(self.out, row, self.out_stride)
        with e.when(e.let(f"xor i1 {self.add}, true")):
            e.sweep(self.cols, lambda column, mask: e.store(e.at(out, column), "zeroinitializer", mask))
        return out

    def sum_rows(self, row: str) -> None:
        e = self.e
        out, scale = self.start_row(row), e.splat(self.scale)

        def add_vector(source: str, column: str, mask: str | None) -> None:
            place = e.at(out, column)
            e.store(place, e.multiply_add(e.load(e.at(source, column), mask), scale, e.load(place, mask)), mask)

        with e.loop(e.lookup(self.starts, row), e.lookup(self.starts, e.add(row, 1))) as entry:
            source = e.row(self.source, e.lookup(self.indices, entry), self.source_stride)
            e.sweep(self.cols, partial(add_vector, source))

    def sum_columns(self, row: str) -> None:
        """One loop over all the entries, so that no branch depends on the selection, and empty targets are free."""
        e = self.e
        out = self.start_row(row)
        source = e.row(self.source, row, self.source_stride)
        with e.loop(0, e.lookup(self.starts, self.cols)) as entry:
            place = e.at(out, e.lookup(self.owners, entry))
            old = e.let(f"load float, ptr {place}")
            value = e.let(f"load float, ptr {e.at(source, e.lookup(self.indices, entry))}")
            scaled = e.let(f"fmul contract float {value}, {self.scale}")
            new = e.let(f"fadd contract float {old}, {scaled}")
            e.do(f"store float {new}, ptr {place}")
