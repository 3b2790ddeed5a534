"""A product as the commands that a GPU runs best: on factors of one storage type, aligned, with long sums split.

The copies and partial results are ordinary matrices, so a recording merges and places them like any others. Every
choice depends on shapes and layouts alone, so a replay rounds as the plain commands do.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nnet.devices.device import Matrix, Product, Repeat, narrowest_type
from nnet.devices.gpu.geometry import Geometry
from nnet.devices.gpu.products import ALIGNMENT, is_aligned, suits_blas
from nnet.devices.kernels.storage import BF16, FLOAT32, StorageType
from nnet.devices.operations import assign, gather_rows
from nnet.devices.selection import Selection
from nnet.integers import ceil_div, round_up

_WORTH_ALIGNING = 1 << 28  # multiply-adds
_LONG_SUM = 2048  # terms; a BLAS does not split the sums of a batch, so such a batch goes as single products
_BUSY_TILES = 512  # work-groups of the tiled product that keep a large GPU busy
_MAX_PARTS = 128
_SHORTEST_PART = 128  # terms
_BLAS_LONGEST_SUM, _BLAS_FEW_TILES = 16384, 32  # a BLAS splits sums itself, but not into enough parts for these


def issue_in_best_form(product: Product, geometry: Geometry) -> None:
    """Send commands that do the product's work to its device's `commands`."""
    c, device = product.c, product.c.device
    storage_type = narrowest_type(product.a, product.b, c)
    if product.repeat.times > 1:
        is_mixed = not product.a.storage_type is product.b.storage_type is storage_type
        if is_mixed or (geometry.is_gpu and product.depth >= _LONG_SUM):
            for part in product.unrolled():
                issue_in_best_form(part, geometry)
        else:
            device.commands.multiply(product)
        return

    uses_tensor_cores = device.has_blas and (storage_type is BF16 or product.precision != "float32")
    must_align = uses_tensor_cores and c.size * product.depth >= _WORTH_ALIGNING
    a, b = (_as_factor(factor, storage_type, must_align) for factor in (product.a, product.b))
    product = product._replace(a=a, b=b, repeat=Repeat())
    if (parts := _count_parts(product, geometry)) > 1:
        _issue_in_parts(product, parts)
    elif must_align and not is_aligned(c):
        result = _aligned_empty(c, FLOAT32)
        device.commands.multiply(product._replace(c=result, addend=None))
        assign(c, result, add=_start_from_addend(product))
    elif device.has_blas and product.addend not in (None, c):
        device.commands.multiply(product._replace(addend=_as_factor(product.addend or c, c.storage_type, False)))
    else:
        device.commands.multiply(product)


def _aligned_empty(like: Matrix, storage_type: StorageType) -> Matrix:
    stride = round_up(like.cols, ALIGNMENT // storage_type.size)
    return like.device.empty_as(storage_type, like.rows, stride).columns(0, like.cols)


def _as_factor(matrix: Matrix, storage_type: StorageType, must_align: bool) -> Matrix:
    """The matrix itself, or an aligned copy in this type. This is where float32 weights get their bf16 copy."""
    if matrix.storage_type is storage_type and (is_aligned(matrix) or not must_align):
        return matrix
    copy = _aligned_empty(matrix, storage_type)
    assign(copy, matrix)
    return copy


def _start_from_addend(product: Product) -> bool:
    """Set c to beta * addend. False if there is no addend."""
    if product.addend:
        assign(product.c, product.addend, product.beta)
    return product.addend is not None


def _count_parts(product: Product, geometry: Geometry) -> int:
    """Into how many parts to split the sums, where a result has too few tiles to occupy a GPU."""
    c, tile = product.c, geometry.tile
    tiles = ceil_div(c.rows, tile.height) * ceil_div(c.cols, tile.width)
    if not geometry.is_gpu:
        return 1
    if c.device.has_blas and suits_blas(product) and (product.depth < _BLAS_LONGEST_SUM or tiles > _BLAS_FEW_TILES):
        return 1
    parts = min(_BUSY_TILES // tiles, product.depth // _SHORTEST_PART, _MAX_PARTS)
    return int(parts) if parts >= 4 else 1


def _issue_in_parts(product: Product, parts: int) -> None:
    """A strided batch takes the parts of the sums at once, and a gather then adds up their results, in order."""
    c, commands = product.c, product.c.device.commands
    length = round_up(ceil_div(product.depth, parts), 16)  # so that every part is aligned as the first is
    whole_parts, rest = divmod(product.depth, length)
    parts = whole_parts + bool(rest)
    results = c.device.empty(parts * c.rows, c.cols)

    def part(number: int, terms: int) -> Product:
        a = (product.a.row_range if product.transpose_a else product.a.columns)(number * length, terms)
        b = (product.b.columns if product.transpose_b else product.b.row_range)(number * length, terms)
        return product._replace(c=results.row_range(number * c.rows, c.rows), a=a, b=b, alpha=1.0, addend=None)

    first, second = part(0, length), part(1, 0)
    steps = second.a.offset - first.a.offset, second.b.offset - first.b.offset, c.size
    commands.multiply(first._replace(repeat=Repeat(whole_parts, *steps)))
    if rest:
        commands.multiply(part(whole_parts, rest))
    gather_rows(c, results, _same_rows(int(parts), int(c.rows)), product.alpha, add=_start_from_addend(product))


@lru_cache(maxsize=256)
def _same_rows(parts: int, rows: int) -> Selection:
    """Row i of each of several results that lie one below another."""
    return Selection.of(np.arange(parts * rows).reshape(parts, rows).T, parts * rows)
