"""Sums of selected rows or columns, as LLVM IR."""

from __future__ import annotations

from functools import partial

from nnet.devices.cpu.codegen.arguments import GatherArguments, read_arguments
from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.host import Host


def gather_source(axis: int, host: Host) -> str:
    writer = _GatherWriter(host)
    sum_selected = writer.sum_columns if axis else writer.sum_rows
    with writer.e.loop("%begin", "%end") as row:
        sum_selected(row)
    return writer.e.source()


class _GatherWriter:
    def __init__(self, host: Host) -> None:
        e = self.e = Emitter(host)
        self.args = read_arguments(e, GatherArguments)
        self.add = e.less(0, self.args.add)

    def start_row(self, row: str) -> str:
        """The address of a row of the result, ready to be added to."""
        e = self.e
        out = e.row(self.args.out.address, row, self.args.out.stride)
        with e.when(e.let(f"xor i1 {self.add}, true")):
            e.sweep(self.args.cols, lambda column, mask: e.store(e.at(out, column), "zeroinitializer", mask))
        return out

    def sum_rows(self, row: str) -> None:
        e = self.e
        out, scale = self.start_row(row), e.splat(self.args.scale)

        def add_vector(source: str, column: str, mask: str | None) -> None:
            place = e.at(out, column)
            e.store(place, e.multiply_add(e.load(e.at(source, column), mask), scale, e.load(place, mask)), mask)

        with e.loop(e.lookup(self.args.starts, row), e.lookup(self.args.starts, e.add(row, 1))) as entry:
            source = e.row(self.args.source.address, e.lookup(self.args.indices, entry), self.args.source.stride)
            e.sweep(self.args.cols, partial(add_vector, source))

    def sum_columns(self, row: str) -> None:
        """One loop over all the entries, so that no branch depends on the selection, and empty targets are free."""
        e = self.e
        out = self.start_row(row)
        source = e.row(self.args.source.address, row, self.args.source.stride)
        with e.loop(0, e.lookup(self.args.starts, self.args.cols)) as entry:
            place = e.at(out, e.lookup(self.args.owners, entry))
            old = e.let(f"load float, ptr {place}")
            value = e.let(f"load float, ptr {e.at(source, e.lookup(self.args.indices, entry))}")
            scaled = e.let(f"fmul contract float {value}, {self.args.scale}")
            new = e.let(f"fadd contract float {old}, {scaled}")
            e.do(f"store float {new}, ptr {place}")
