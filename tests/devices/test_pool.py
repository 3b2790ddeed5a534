import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.devices.cpu.memory import HostPool
from nnet.devices.resources.pool import Pool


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


@given(st.lists(st.one_of(st.integers(0, 20), st.integers(60_000, 70_000), st.integers(10**6, 10**7)), max_size=40))
def test_host_blocks_never_overlap_and_join_up_again(requests):
    """A small number gives a block back."""
    pool, held = HostPool(), []
    for request in requests:
        if request <= 20 and held:
            pool.returned.append(held.pop(request % len(held)))
            continue
        capacity, storage = block = pool.take(request)
        assert request <= capacity <= len(storage.array) and storage.address == storage.array.ctypes.data
        assert storage.address % 64 == 0 and not any(np.shares_memory(storage.array, other.array) for _, other in held)
        held.append(block)
    pool.returned.extend(held)
    pool.take(0)
    assert [gap.stop - gap.start for gap in pool._gaps] == [len(region.array) for region in pool._regions.values()]


def test_host_memory_of_one_size_serves_another():
    pool = HostPool()
    small = [pool.take(10**6) for _ in range(8)]
    pool.returned.extend(small)
    assert pool.take(7 * 10**6)[1].address == small[0][1].address and pool.allocations == 1
