"""Matrix products as tasks: which code runs, and how threads share the work."""

from __future__ import annotations

import struct
from functools import partial

from nnet.devices.cpu import filters
from nnet.devices.cpu.codegen import product_code, transposed_code
from nnet.devices.cpu.codegen.product_code import PRODUCTS_PER_ELEMENT
from nnet.devices.cpu.scheduling.tasks import MIN_BLOCK, SHARED_WORK, Machine, Packed, TaskQueue, address
from nnet.devices.cpu.scheduling.team import job, task
from nnet.devices.device import Matrix, Product
from nnet.devices.operations import assign, transposed
from nnet.integers import ceil_div

_PLAIN_COPY = ((1,),)  # one sum, of one matrix


def multiply(queue: TaskQueue, product: Product) -> None:
    if product.precision != "float32":
        from nnet.devices.cpu import low_precision  # few programs need it, and all would wait for its import

        if low_precision.multiply(queue, product):
            return
    if filters.multiply(queue, product):
        return
    repeat = product.repeat
    if product.transpose_a:  # the code can repeat as in a convolution's weight gradient, which sums its products
        code_can_repeat = not product.transpose_b and repeat.c == 0
    else:  # or sum over taps, or slide one matrix of weights along the rows
        slides = repeat.b == 0 and product.c.widened(repeat.turns, repeat.c).cols <= product.c.stride
        code_can_repeat = repeat.c == 0 or slides
    if repeat.turns > 1 and not code_can_repeat:
        for part in product.unrolled():
            multiply(queue, part)
    elif product.transpose_a:
        _multiply_transposed(queue, product)
    else:
        _multiply_packed(queue, product)


def _packing(machine: Machine, b: Matrix, transpose: bool, taps: int, step: int, width: int) -> Packed:
    """Panels of `width` columns, one in each row. A panel holds those columns of each tap's weights in turn."""
    depth, cols = (b.cols, b.rows) if transpose else (b.rows, b.cols)
    panels = machine.empty(ceil_div(cols, width), taps * depth * width)
    function, calls = machine.function(product_code.pack_source, width, transpose, _PLAIN_COPY), []
    for tap, part in enumerate(panels.split(taps)):
        layouts = address(b.moved(tap * step)), b.stride, 0, address(part), part.stride
        calls.append(task(function, panels.rows, struct.pack(product_code.PACK_ARGUMENTS, cols, depth, *layouts)))
    threads = machine.threads if b.size >= SHARED_WORK else 1
    return Packed(panels, job(calls, panels.rows, ceil_div(panels.rows, threads), threads))


def _multiply_packed(queue: TaskQueue, product: Product) -> None:
    """Threads share out the rows, so that it can be fused. If those are too few, they share out b's panels."""
    c, a, addend, repeat = product.c, product.a, product.addend, product.repeat
    machine = queue.machine
    count, taps = (repeat.turns, 1) if repeat.c else (1, repeat.turns)
    tile = product_code.choose_tile(c.cols, machine.host)
    form = product.transpose_b, taps, repeat.b, tile.vectors * machine.host.lanes
    packed = queue.packed(product.b, form, partial(_packing, machine, product.b, *form))
    panels = packed.panels
    accesses = [(c.widened(count, repeat.c), True, True), (a.widened(repeat.turns, repeat.a), False, True)]
    c_layout = address(c), c.stride, repeat.c
    if addend is c:
        addend_layout = c_layout
    elif addend is None:
        addend_layout = 0, 0, 0
    else:
        addend_layout = address(addend), 0, 0
        accesses += [(addend, False, False)]
    work = count * c.rows * panels.size // PRODUCTS_PER_ELEMENT
    has_few_rows = c.rows < 2 * MIN_BLOCK * machine.threads and work >= SHARED_WORK
    results_are_apart = count == 1 or repeat.c >= c.cols
    by_panels = has_few_rows and results_are_apart and 1 < machine.threads <= panels.rows
    sizes = c.rows if by_panels else 0, c.cols, a.cols, count, taps
    layouts = address(panels), address(a), a.stride, repeat.a, *c_layout, *addend_layout
    arguments = struct.pack(product_code.ARGUMENTS, *sizes, *layouts, product.alpha, product.beta)
    function = machine.function(product_code.product_source, tile)
    if by_panels:
        call = task(function, panels.rows, arguments)
        queue.run_alone(call, panels.rows, c, block=ceil_div(panels.rows, machine.threads), kept_alive=packed)
    else:
        call = task(function, c.rows, arguments)
        queue.submit(call, c.rows, accesses, work, weights=panels.size, kept_alive=packed)


def _multiply_transposed(queue: TaskQueue, product: Product) -> None:
    """Threads share out blocks of c. The code only adds to c, so the addend is put there first."""
    c, a, addend, repeat = product.c, product.a, product.addend, product.repeat
    b = transposed(product.b) if product.transpose_b else product.b
    assign(c, addend or 0.0, product.beta if addend else 1.0)
    machine, host = queue.machine, queue.machine.host
    is_large = repeat.turns * c.size * a.rows >= SHARED_WORK * PRODUCTS_PER_ELEMENT
    tile = transposed_code.choose_tile(c.rows, c.cols, host)
    height, width = transposed_code.block_shape(c.rows, c.cols, tile, host.lanes, machine.threads if is_large else 1)
    sizes = c.rows, c.cols, height, width, a.rows, repeat.turns
    layouts = address(a), a.stride, repeat.a, address(b), b.stride, repeat.b, address(c), c.stride
    arguments = struct.pack(transposed_code.ARGUMENTS, *sizes, *layouts, product.alpha)
    blocks = ceil_div(c.rows, height) * ceil_div(c.cols, width)
    call = task(machine.function(transposed_code.transposed_source, tile), blocks, arguments)
    queue.run_alone(call, blocks, c, block=1 if is_large else blocks, kept_alive=b)
