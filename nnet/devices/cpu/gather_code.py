"""Sums of selected rows or columns, as LLVM IR."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nnet.devices.cpu.emitter import Emitter

if TYPE_CHECKING:
    from nnet.devices.cpu.compiler import Host

ARGUMENTS = "8qd"  # columns, add, starts, indices, out, its stride, source, its stride, scale


def gather_source(axis: int, host: Host) -> str:
    writer = _GatherWriter(host)
    with writer.e.loop("%begin", "%end") as row:
        (writer.sum_columns if axis else writer.sum_rows)(row)
    return writer.e.source()


class _GatherWriter:
    def __init__(self, host: Host) -> None:
        e = self.e = Emitter(host)
        self.cols, self.add = e.argument(), e.less(0, e.argument())
        self.starts, self.indices = e.argument("ptr"), e.argument("ptr")
        self.out, self.out_stride = e.argument("ptr"), e.argument()
        self.source, self.source_stride = e.argument("ptr"), e.argument()
        self.scale = e.argument("double")

    def lookup(self, table: str, index: str) -> str:
        e = self.e
        return e.let(f"sext i32 {e.let('load i32, ptr ' + e.at(table, index, 'i32'))} to i64")

    def entries(self, target: str) -> tuple[str, str]:
        return self.lookup(self.starts, target), self.lookup(self.starts, self.e.add(target, 1))

    def sum_rows(self, row: str) -> None:
        e = self.e
        out, scale = e.row(self.out, row, self.out_stride), e.splat(self.scale)

        def add_vector(source: str, column: str, mask: str | None) -> None:
            place = e.at(out, column)
            e.store(place, e.multiply_add(e.load(e.at(source, column), mask), scale, e.load(place, mask)), mask)

        with e.when(e.let(f"xor i1 {self.add}, true")):
            e.sweep(self.cols, lambda column, mask: e.store(e.at(out, column), "zeroinitializer", mask))
        with e.loop(*self.entries(row)) as entry:
            source = e.row(self.source, self.lookup(self.indices, entry), self.source_stride)
            e.sweep(self.cols, partial(add_vector, source))

    def sum_columns(self, row: str) -> None:
        e = self.e
        out, source = e.row(self.out, row, self.out_stride), e.row(self.source, row, self.source_stride)
        with e.loop(0, self.cols) as column:
            total, place = e.variable("float", "0.0"), e.at(out, column)
            with e.loop(*self.entries(column)) as entry:
                value = e.let(f"load float, ptr {e.at(source, self.lookup(self.indices, entry))}")
                e.set(total, e.let(f"fadd float {e.get(total)}, {value}"))
            old = e.select(self.add, e.let(f"load float, ptr {place}"), "0.0", "float")
            scaled = e.let(f"fmul float {e.get(total)}, {self.scale}")
            e.do(f"store float {e.let(f'fadd float {old}, {scaled}')}, ptr {place}")
