"""Products in a lower precision as tasks: which of them it serves, and how threads share the work."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable
from functools import partial

from nnet.devices.cpu.codegen import transposed_code
from nnet.devices.cpu.codegen.product_code import CACHE_LINE, Tile
from nnet.devices.cpu.low_precision import product_code
from nnet.devices.cpu.low_precision.arithmetic import GROUP, PANEL_FOOTER, ROW_HEADER
from nnet.devices.cpu.low_precision.gradient_code import gradient_source
from nnet.devices.cpu.low_precision.schemes import Scheme, choose_tile, scheme_for
from nnet.devices.cpu.low_precision.trial import gives_right_result
from nnet.devices.cpu.scheduling.tasks import MIN_BLOCK, SHARED_WORK, Machine, Packed, TaskQueue, address
from nnet.devices.cpu.scheduling.team import job, task
from nnet.devices.device import Product
from nnet.devices.operations import assign
from nnet.devices.precision import is_worth_rounding
from nnet.integers import ceil_div, round_up

_PRODUCTS_PER_ELEMENT = 32  # multiply-adds that take as long as one element of a kernel

_Issuer = Callable[[TaskQueue, Product, Scheme, Tile], None]

_is_sound: dict[tuple[object, ...], bool] = {}  # of each piece of code that has been tried


def multiply(queue: TaskQueue, product: Product) -> bool:
    """Returns False, and does nothing, if the product is better done in float32."""
    host = queue.machine.host
    scheme = scheme_for(product.precision, host)
    if scheme is None or not is_worth_rounding(product):
        return False
    issue: _Issuer
    if product.transpose_a:
        issue, tile = _multiply_transposed, transposed_code.choose_tile(*product.c.shape, host)
        if scheme.precision != "bf16" or product.transpose_b:
            return False
        is_one_task = product.repeat.c == 0
    else:
        issue, tile = _multiply_packed, choose_tile(scheme, product.c.cols, host.lanes)
        is_one_task = product.repeat.c == 0 or _slides(product, scheme)
        scales_addend = product.addend is not None and product.beta != 1
        if scales_addend or _StackLayout(product, scheme, host.lanes).batch_rows < tile.rows:
            return False
    code = queue.machine, scheme, tile, product.transpose_a, product.transpose_b
    if code not in _is_sound:
        _is_sound[code] = _passes_trial(queue.machine, issue, scheme, tile, product)
    if not _is_sound[code]:
        return False
    for part in [product] if is_one_task else product.unrolled():
        issue(queue, part, scheme, tile)
    return True


def _passes_trial(machine: Machine, issue: _Issuer, scheme: Scheme, tile: Tile, like: Product) -> bool:
    """Each piece of code is tried once in each process, as not all processors have been seen to run it."""
    transposes = like.transpose_a, like.transpose_b
    if gives_right_result(machine, lambda queue, product: issue(queue, product, scheme, tile), *transposes):
        return True
    logging.getLogger("nnet").warning(
        "the %s code with %s gives wrong results on this CPU, %s, so float32 takes its place; please report this",
        scheme.precision,
        scheme.instruction,
        machine.host.cpu,
    )
    return False


def _slides(product: Product, scheme: Scheme) -> bool:
    """Whether one matrix of weights slides along the rows, by windows that leave no gaps and need no padding."""
    repeat = product.repeat
    stays_in_rows = repeat.c > 0 and product.writes()[0].cols <= product.c.stride
    return (
        repeat.b == 0 and stays_in_rows and 0 < repeat.a <= product.depth and product.depth % scheme.terms_in_step == 0
    )


class _StackLayout:
    """How a product's rows lie on the stack."""

    def __init__(self, product: Product, scheme: Scheme, lanes: int) -> None:
        repeat = product.repeat
        self.taps = 1 if repeat.c else repeat.turns
        self.windows = repeat.turns if _slides(product, scheme) else 1
        self.span = product.depth + (self.windows - 1) * repeat.a  # floats of each tap
        self.tap_words = round_up(product.depth, scheme.terms_in_step) // scheme.terms_in_word
        self.window_bytes = repeat.a * 4 // scheme.terms_in_word
        last_tap_words = round_up(self.span, GROUP * lanes) // scheme.terms_in_word
        lines = ceil_div(ROW_HEADER + (self.taps - 1) * self.tap_words + last_tap_words, CACHE_LINE)
        self.pitch = (lines | 1) * CACHE_LINE  # odd, so that the rows spread over all the cache's sets
        self.batch_rows = product_code.BATCH_WORDS // self.pitch


def _packing(machine: Machine, product: Product, scheme: Scheme, vectors: int, shape: _StackLayout) -> Packed:
    """A panel in each row."""
    b, cols, width = product.b, product.c.cols, vectors * machine.host.lanes
    panels = machine.empty(ceil_div(cols, width), (shape.taps * shape.tap_words + PANEL_FOOTER) * width)
    sizes = cols, product.depth, shape.taps, shape.tap_words
    arguments = struct.pack(
        product_code.PACK_ARGUMENTS, *sizes, address(b), b.stride, product.repeat.b, address(panels)
    )
    function = machine.function(product_code.pack_source, scheme, vectors, product.transpose_b)
    threads = machine.threads if b.size >= SHARED_WORK else 1
    return Packed(
        panels, job([task(function, panels.rows, arguments)], panels.rows, ceil_div(panels.rows, threads), threads)
    )


def _multiply_packed(queue: TaskQueue, product: Product, scheme: Scheme, tile: Tile) -> None:
    """Threads share out the rows, so that it can be fused. If those are too few, they share out b's panels."""
    c, a, addend, repeat = product.c, product.a, product.addend, product.repeat
    machine = queue.machine
    shape = _StackLayout(product, scheme, machine.host.lanes)
    form = scheme, tile.vectors, product.transpose_b, shape.taps, repeat.b
    packed = queue.packed(product.b, form, partial(_packing, machine, product, scheme, tile.vectors, shape))
    panels = packed.panels

    accesses = [(product.writes()[0], True, True), (a.widened(repeat.turns, repeat.a), False, True)]
    c_layout = address(c), c.stride, repeat.c
    addend_layout = c_layout if addend is c else (0, 0, 0)
    if addend is not None and addend is not c:  # a bias, which stays where it is
        addend_layout = address(addend), 0, 0
        accesses.append((addend, False, False))
    work = repeat.turns * c.size * product.depth // _PRODUCTS_PER_ELEMENT
    has_few_rows = c.rows < 2 * MIN_BLOCK * machine.threads and work >= SHARED_WORK
    by_panels = has_few_rows and shape.windows == 1 and 1 < machine.threads <= panels.rows

    sizes = c.rows if by_panels else 0, c.cols, shape.taps * shape.tap_words, shape.windows
    rows = address(a), shape.taps, repeat.a, shape.span, shape.tap_words, a.stride
    batch = _whole_tiles(shape.batch_rows, tile), shape.pitch, shape.window_bytes
    values = *sizes, address(panels), *rows, *batch, *c_layout, *addend_layout, product.alpha
    function = machine.function(product_code.product_source, scheme, tile)
    call = task(function, panels.rows if by_panels else c.rows, struct.pack(product_code.ARGUMENTS, *values))
    if by_panels:
        queue.run_alone(call, panels.rows, c, block=ceil_div(panels.rows, machine.threads), kept_alive=packed)
    else:
        queue.submit(call, c.rows, accesses, work, weights=panels.size, kept_alive=packed)


def _whole_tiles(rows: int, tile: Tile) -> int:
    """Rounded down; if possible so that a block of the fused group makes batches of even size."""
    unit = next(unit for unit in (2 * MIN_BLOCK, MIN_BLOCK, tile.rows) if unit <= rows)
    return rows - rows % unit


def _multiply_transposed(queue: TaskQueue, product: Product, scheme: Scheme, tile: Tile) -> None:
    """Threads share out blocks of c. The code only adds to c, so the addend is put there first."""
    c, a, b, addend, repeat = product.c, product.a, product.b, product.addend, product.repeat
    machine = queue.machine
    if addend is not c or product.beta != 1:
        assign(c, addend or 0.0, product.beta if addend else 1.0)
    threads = machine.threads if repeat.turns * c.size * a.rows >= SHARED_WORK * _PRODUCTS_PER_ELEMENT else 1
    height, width = transposed_code.block_shape(c.rows, c.cols, tile, machine.host.lanes, threads)
    sizes = c.rows, c.cols, height, width, a.rows, repeat.turns
    layouts = address(a), a.stride, repeat.a, address(b), b.stride, repeat.b, address(c), c.stride
    arguments = struct.pack(transposed_code.ARGUMENTS, *sizes, *layouts, product.alpha)
    blocks = ceil_div(c.rows, height) * ceil_div(c.cols, width)
    call = task(machine.function(gradient_source, scheme, tile), blocks, arguments)
    queue.run_alone(call, blocks, c, block=1 if threads > 1 else blocks, kept_alive=(a, b))
