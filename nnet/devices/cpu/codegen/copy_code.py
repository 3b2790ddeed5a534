"""Copying rows to memory that is not a matrix's, as LLVM IR."""

from __future__ import annotations

from typing import NamedTuple

from nnet.devices.cpu.codegen.arguments import Integer, Strided, read_arguments
from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.host import Host


class CopyArguments(NamedTuple):
    cols: Integer
    out: Strided
    source: Strided


def copy_source(host: Host) -> str:
    e = Emitter(host)
    cols, out, source = read_arguments(e, CopyArguments)
    with e.loop("%begin", "%end") as row:
        target, origin = e.row(out.address, row, out.stride), e.row(source.address, row, source.stride)
        e.sweep(cols, lambda col, mask: e.store(e.at(target, col), e.load(e.at(origin, col), mask), mask))
    return e.source()
