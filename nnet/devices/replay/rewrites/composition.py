"""New kernels made of old ones: two in a row as one, or one with fewer results."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache, lru_cache
from typing import NamedTuple

from nnet.devices.commands import Launch
from nnet.devices.device import Matrix
from nnet.devices.kernels.expression import Expr
from nnet.devices.kernels.storage import BF16
from nnet.devices.kernels.trace import Trace

_TRACES_KEPT = 4096


class _Source(NamedTuple):
    """Where an operand's value comes from: an input of the new kernel, or a result of the kernel before."""

    is_result: bool
    number: int
    is_rounded: bool = False  # a result that would have been stored as bf16, and loaded again


class _Part(NamedTuple):
    trace: Trace
    sources: tuple[_Source | None, ...]  # for each operand of the trace; None if it is only written
    kept: tuple[int, ...]  # the results that are stored


def merged(first: Launch, second: Launch) -> Launch:
    """Two launches of one shape as one. Where either writes what the other touches, both must have the same view."""
    overwritten = second.writes()
    kept = [number for number, out in enumerate(first.writes()) if _find(out, overwritten) is None]
    return _composed([(first, kept), (second, range(len(overwritten)))])


def with_results(launch: Launch, kept: Collection[int]) -> Launch:
    """The launch with only these of its results, by their numbers."""
    return _composed([(launch, kept)])


def _find(operand: Matrix | float, others: list[Matrix] | list[Matrix | float]) -> int | None:
    if isinstance(operand, Matrix):
        for number, other in enumerate(others):
            if isinstance(other, Matrix) and operand.same_view(other):
                return number
    return None


def _composed(launches: list[tuple[Launch, Collection[int]]]) -> Launch:
    inputs: list[Matrix | float] = []
    outputs: list[Matrix] = []
    written_before: list[Matrix] = []

    def source_of(operand: Matrix | float) -> _Source:
        if (number := _find(operand, written_before)) is not None:
            return _Source(True, number, written_before[number].storage_type is BF16)
        if (number := _find(operand, inputs)) is None:
            number = len(inputs)
            inputs.append(operand)
        return _Source(False, number)

    parts = []
    for launch, kept in launches:
        reads = launch.trace.reads
        sources = [source_of(operand) if number in reads else None for number, operand in enumerate(launch.operands)]
        parts.append(_Part(launch.trace, tuple(sources), tuple(kept)))
        written_before = launch.writes()
        outputs += [written_before[number] for number in kept]
    trace, used = _compose(tuple(parts))
    return Launch(trace, [*(inputs[number] for number in used), *outputs], launch.rows, launch.cols)


@lru_cache(_TRACES_KEPT)  # so that layers which are alike share their machine code
def _compose(parts: tuple[_Part, ...]) -> tuple[Trace, list[int]]:
    """The trace, and which inputs it reads, in the order of its operands."""
    input_kinds: dict[int, str] = {}

    @cache
    def value(part: int, instruction: int) -> Expr:
        trace, sources, _ = parts[part]
        step = trace.code[instruction]
        if step.op != "load":
            return Expr(step.op, *(value(part, arg) for arg in step.args), constant=step.constant)
        is_result, number, is_rounded = sources[step.constant]
        if is_result:
            result = value(part - 1, parts[part - 1].trace.results[number].value)
            return Expr("round_to_bf16", result) if is_rounded else result
        input_kinds[number] = trace.kinds[step.constant]
        return Expr("load", constant=list(input_kinds).index(number))

    stored, output_kinds = [], []
    for part, (trace, _, kept) in enumerate(parts):
        for result in (trace.results[number] for number in kept):
            expr = value(part, result.value)
            stored.append((Expr("column_sum", expr) if result.summed else expr, result.added))
            output_kinds.append(trace.kinds[result.operand])
    outputs = [(operand, expr, added) for operand, (expr, added) in enumerate(stored, len(input_kinds))]
    name = "_".join(part.trace.name for part in parts)[:60]
    return Trace(name, [*input_kinds.values(), *output_kinds], outputs), list(input_kinds)
