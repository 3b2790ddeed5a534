"""How threads share a product. It is the same in every precision, for which only the compiled code differs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nnet.devices.cpu.codegen.arguments import RepeatedMatrix, pack
from nnet.devices.cpu.codegen.tiles import Tile
from nnet.devices.cpu.codegen.transposed_code import TransposedArguments, block_shape
from nnet.devices.cpu.scheduling.tasks import MIN_BLOCK, SHARED_WORK, Machine, Packed, TaskQueue, address, strided
from nnet.devices.cpu.scheduling.team import job, task
from nnet.devices.device import Matrix, Product
from nnet.devices.operations import assign, transposed
from nnet.integers import ceil_div


def repeated(matrix: Matrix, step: int) -> RepeatedMatrix:
    return RepeatedMatrix(address(matrix), matrix.stride, step)


def addend_of(product: Product) -> RepeatedMatrix:
    """The result itself, a bias that stays where it is, or address 0 for none."""
    if product.addend is product.c:
        return repeated(product.c, product.repeat.c)
    return RepeatedMatrix(0 if product.addend is None else address(product.addend), 0, 0)


def slides_along_rows(product: Product) -> bool:
    """Whether the repeats share one matrix of weights, and their results stay within c's rows: a convolution."""
    c, repeat = product.c, product.repeat
    return repeat.b == 0 and c.widened(repeat.times, repeat.c).cols <= c.stride


def packing(machine: Machine, panels: Matrix, calls: list[bytes], count: int, work: int) -> Packed:
    """Threads share out the `count` panels that the calls write, if there is enough work."""
    threads = machine.threads if work >= SHARED_WORK else 1
    return Packed(panels, job(calls, count, ceil_div(count, threads), threads))


def submit_packed(
    queue: TaskQueue,
    product: Product,
    packed: Packed,
    function: int,
    arguments: Callable[[int], tuple[Any, ...]],
    work: int,
    panels_are_apart: bool,
) -> None:
    """Threads share out the rows, so that the product can be fused. If those are too few, they share out the panels.

    That needs `panels_are_apart`: no two panels write the same results. `arguments(rows)` is for `task_bounds`.
    """
    c, repeat, addend, threads = product.c, product.repeat, product.addend, queue.machine.threads
    count = packed.panels.rows
    if panels_are_apart and 1 < threads <= count and c.rows < 2 * MIN_BLOCK * threads and work >= SHARED_WORK:
        call = task(function, count, pack(arguments(c.rows)))
        queue.run_alone(call, count, c, block=ceil_div(count, threads), kept_alive=packed)
        return
    accesses = [(product.writes()[0], True, True), (product.a.widened(repeat.times, repeat.a), False, True)]
    if addend is not None and addend is not c:
        accesses.append((addend, False, False))
    call = task(function, c.rows, pack(arguments(0)))
    queue.submit(call, c.rows, accesses, work, weights=packed.panels.size, kept_alive=packed)


def submit_transposed(queue: TaskQueue, product: Product, function: int, tile: Tile, products_per_element: int) -> None:
    """Threads share out blocks of c. The code only adds to c, so the addend is put there first."""
    c, a, addend, repeat, machine = product.c, product.a, product.addend, product.repeat, queue.machine
    b = transposed(product.b) if product.transpose_b else product.b
    assign(c, addend or 0.0, product.beta if addend else 1.0)
    threads = machine.threads if repeat.times * c.size * a.rows >= SHARED_WORK * products_per_element else 1
    height, width = block_shape(c.rows, c.cols, tile, machine.host.lanes, threads)
    arguments = TransposedArguments(
        rows=c.rows,
        cols=c.cols,
        block_rows=height,
        block_cols=width,
        depth=a.rows,
        repeats=repeat.times,
        a=repeated(a, repeat.a),
        b=repeated(b, repeat.b),
        c=strided(c),
        alpha=product.alpha,
    )
    blocks = ceil_div(c.rows, height) * ceil_div(c.cols, width)
    call = task(function, blocks, pack(arguments))
    queue.run_alone(call, blocks, c, block=1 if threads > 1 else blocks, kept_alive=(a, b))
