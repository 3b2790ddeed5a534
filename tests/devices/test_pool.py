import numpy as np
import pytest

from nnet.devices.pool import Pool


def forward(pool, length):
    """Each layer's output is made while its input is still held."""
    x = pool.take(length * 40)
    for width in (1280, 1280, 640, 512, 2000):
        y = pool.take(length * width)
        assert y[0] >= length * width
        pool.returned.append(x)
        x = y
    pool.returned.append(x)


@pytest.mark.parametrize("seed", [0, 1, 2, 86, 93])
def test_allocation_dies_out_though_lengths_vary(seed):
    sizes = []
    pool, lengths = Pool(sizes.append), np.random.default_rng(seed).integers(300, 1300, 100).tolist()
    for length in lengths * 5:  # the allowance grows with the peak, so it takes a few passes to settle
        forward(pool, length)
    sizes.clear()
    for length in lengths:
        forward(pool, length)
    assert sizes == []
