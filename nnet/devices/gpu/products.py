"""How a product is cut into pieces that the tiled program or a BLAS can take, and which of the two gets it."""

from __future__ import annotations

from collections.abc import Iterator

from nnet.devices.device import Matrix, Product, Repeat
from nnet.devices.replay.rewrites.overlap import overlap
from nnet.integers import ceil_div

ALIGNMENT = 16  # bytes; the fastest kernels for tensor cores need every row to start at a multiple of this
_SMALL_PRODUCT = 1 << 25  # multiply-adds: about as long as a call to a BLAS takes at the least
_SHORT_SUM = 96
_FEW_COLUMNS = 32


def is_aligned(matrix: Matrix) -> bool:
    size = matrix.storage_type.size
    return matrix.offset * size % ALIGNMENT == matrix.stride * size % ALIGNMENT == 0


def without_overlap(product: Product) -> Iterator[Product]:
    """The same work as repeated products whose results are either all apart, or all in one place and summed."""
    c, repeat = product.c, product.repeat
    clashes = [gap for gap in range(1, repeat.times) if repeat.c and overlap(c, c.moved(gap * repeat.c))]
    if not clashes:
        yield product
    elif product.addend is c and product.beta == 1:
        # The products only add, so their order is free. Results 6 wide and 4 apart go as 0, 2, 4... and 1, 3, 5...
        spacing = max(clashes) + 1
        for start, first in zip(range(spacing), product.unrolled()):
            count = ceil_div(repeat.times - start, spacing)
            yield first._replace(repeat=Repeat(count, repeat.a * spacing, repeat.b * spacing, repeat.c * spacing))
    else:
        yield from product.unrolled()


def suits_blas(product: Product) -> bool:
    """All large products do. The tiled program takes the natural gradient's small ones, many in one launch.

    The choice depends on the shape alone, so that a replay rounds as the plain commands do.
    """
    c, depth = product.c, product.depth
    if any(matrix.rows > 1 and matrix.stride < matrix.cols for matrix in (product.a, product.b, c)):
        return False  # a BLAS refuses rows that overlap
    if c.size * depth * product.repeat.times > _SMALL_PRODUCT:
        return True
    # A small product is for the BLAS only if a recurrence or a stream might wait for it, and so it runs alone.
    is_thin = depth <= _SHORT_SUM or c.cols <= _FEW_COLUMNS
    is_gradient = product.transpose_a or c.cols % 2 == 1  # the column of a bias makes the width odd
    return not (is_thin or is_gradient)


def blas_batches(product: Product) -> Iterator[Product]:
    """A strided batch neither sums its products nor steps backwards."""
    repeat = product.repeat
    if repeat.c > 0 and repeat.a >= 0 and repeat.b >= 0:
        yield product
    else:
        yield from product.unrolled()
