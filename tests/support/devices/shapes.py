"""Each shape of kernel, checked against numpy, at sizes that cross the edges of a GPU's work-groups and tiles.

As a script, it runs the shapes that it is given on `opencl`. That is how they get under Oclgrind.
"""

import sys
from unittest.mock import patch

import numpy as np
from support.devices.arc_checks import check_gpu_forms
from support.devices.matrices import REFERENCE, draw, strided

import nnet.devices as d
from nnet.devices.commands import Gather, Launch
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.kernels.storage import BF16, FLOAT32


@d.kernel
def mixed(x, across, down, scale):
    return d.where(x > 0, d.tanh(x * across), down) * scale + d.uniform(7) + d.row() - d.column()


@d.kernel
def normalized(x, down):
    """Two rounds of reductions, and two in one round."""
    shifted = x * down - d.row_max(x)
    return shifted / d.row_sum(abs(shifted)), d.row_sum(x) + down


@d.kernel
def column_scaled(x, down):
    """Every thread reads the column, and with no reduction between, one thread overwrites it."""
    return x * down, down + 1


@d.kernel
def summed(x):
    return x * 2, d.column_sum(x * x), d.column_sum(x)


@d.kernel
def grand_total(x):
    return d.total(x * x)


def compare(device, shapes, command, halves=(), tolerance=1e-4):
    """Outputs may be inputs too, so all the matrices are compared. Those numbered in `halves` are stored as bf16."""
    results = []
    for on in (device, REFERENCE):
        types = [BF16 if number in halves else FLOAT32 for number in range(len(shapes))]
        matrices = [strided(on, values, kind) for values, kind in zip(draw(0, *shapes), types)]
        command(*matrices)
        results.append([matrix.numpy() for matrix in matrices])
    for got, want in zip(*results):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def elementwise(device):
    for rows, cols in ((2, 300), (11, 5)):
        shapes = (rows, cols), (1, cols), (rows, 1)
        compare(device, shapes, lambda x, across, down: mixed(x, across, down, 0.5, out=x))


def row_reductions(device):
    for rows, cols in ((2, 300), (6, 40)):
        compare(device, [(rows, cols), (rows, 1)], lambda x, down: normalized(x, down, out=(x, down)))
        compare(device, [(rows, cols), (rows, 1)], lambda x, down: column_scaled(x, down, out=(x, down)))


def column_reductions(device):
    for rows, cols in ((3, 300), (11, 40)):
        shapes = (rows, cols), (1, cols), (1, cols)
        compare(device, shapes, lambda x, squares, sums: summed(x, out=(x, squares, d.added(sums))))
        compare(device, [(rows, cols), (1, 1)], lambda x, total: grand_total(x, out=d.added(total)))


def gathers_and_scatters(device):
    """A scatter-add is the gather by the transpose, in which many sources meet in one target."""
    selection = d.Selection.of(np.random.default_rng(0).integers(-1, 7, (70, 3)), 7)
    for chosen, add in ((selection, False), (selection.T, True)):
        by_rows = (chosen.targets, 9), (chosen.sources, 9)
        by_columns = (9, chosen.targets), (9, chosen.sources)
        compare(device, by_rows, lambda out, x: d.gather_rows(out, x, chosen, 0.5, add))  # noqa: B023
        compare(device, by_columns, lambda out, x: d.gather_columns(out, x, chosen, 0.5, add))  # noqa: B023


def products(device):
    compare(device, [(66, 5), (66, 18), (5, 18), (1, 5)], lambda c, a, b, bias: d.matmul(c, a, b.T, plus=bias))
    compare(device, [(5, 66), (18, 5), (18, 66)], lambda c, a, b: d.matmul(c, a.T, b, 0.5, plus=c, beta=2.0))


def repeated_products(device):
    """A convolution's three: results side by side, results that are summed, and results that overlap."""

    def convolve(x, weights, y):
        window, result = x[:, :6], y[:, :3]
        d.matmul(result, window, weights.T, repeat=d.Repeat(3, a=4, c=3))
        d.matmul(weights, result.T, window, 0.1, repeat=d.Repeat(3, a=3, b=4))
        d.matmul(window, result, weights, 0.1, plus=window, repeat=d.Repeat(3, a=3, c=4))

    compare(device, [(4, 14), (3, 6), (4, 9)], convolve)


def products_of_taps(device):
    """A filter's two taps are two rows apart. Backwards, their results overlap by rows."""

    def filtered(x, weights, y, bias):
        window, tap, distance = x[:4], weights[:, :6], 2 * x.stride
        d.matmul(y, window, tap.T, plus=bias, repeat=d.Repeat(2, a=distance, b=6))
        d.matmul(window, y, tap, 0.1, plus=window, repeat=d.Repeat(2, b=6, c=distance))
        d.matmul(x[2:], y, tap, 0.1, plus=x[2:], repeat=d.Repeat(2, b=6, c=-distance))

    compare(device, [(6, 6), (3, 12), (4, 3), (1, 3)], filtered)


class Commands(list):
    """The commands that a function issues to a device, which does not get them."""

    def __init__(self, device, function):
        device.commands = self
        try:
            function()
        finally:
            device.commands = device

    def launch(self, *arguments):
        self.append(Launch(*arguments))

    def gather(self, *arguments):
        self.append(Gather(*arguments))

    def multiply(self, product):
        self.append(product)


def batches(device):
    """Three layers of different sizes. Each program is launched once for all of them."""
    selection = d.Selection.of([2, 0, -1], 3)
    sizes = [(3, 70), (5, 9), (4, 300)]
    shapes = [shape for rows, cols in sizes for shape in ((rows, cols), (rows, 1), (2, cols), (3, cols), (rows, 3))]

    def layers(*matrices):
        for number in range(0, len(matrices), 5):
            x, down, sums, picked, y = matrices[number : number + 5]
            normalized(x, down, out=(x, down))
            summed(x, out=(x, sums[:1], d.added(sums[1:])))
            d.gather_rows(picked, x[:3], selection, 0.5 + number, add=True)
            d.matmul(y, x, picked.T, 1.0 + number)

    def replay(*matrices):
        on = matrices[0].device
        commands = on.arrange(Commands(on, lambda: layers(*matrices)))
        assert len(commands) <= 5 or not isinstance(on, GpuDevice)
        on.compile(commands)()

    compare(device, shapes, replay)


def sums_in_several_rounds(device):
    """With few partial sums for each thread, those of a column or a total are first added up in strips."""
    with patch("nnet.devices.gpu.geometry._GPU_TERMS", 2), patch("nnet.devices.gpu.geometry._CPU_TERMS", 2):
        shapes = (150, 19), (1, 19), (1, 19)
        compare(device, shapes, lambda x, squares, sums: summed(x, out=(None, squares, d.added(sums))))
        compare(device, [(150, 19), (1, 1)], lambda x, total: grand_total(x, out=total))


def tall_strips(device):
    """In a large matrix a thread takes four rows at a time, and then those that are left one by one."""
    selection = d.Selection.of([[2, 1], [0, -1], [4, 3]], 5)

    def routine(x, across, down, sums, picked):
        mixed(x, across, down, 0.5, out=x)
        summed(x, out=(x, None, sums))
        d.gather_columns(picked, x, selection, 0.5, add=True)

    with patch("nnet.devices.gpu.geometry._BUSY_THREADS", 1):
        compare(device, [(39, 5), (1, 5), (39, 1), (1, 5), (39, 3)], routine)


def long_sums(device):
    """They are split into equal parts and a shorter one."""
    with patch("nnet.devices.gpu.product_forms._SHORTEST_PART", 16):
        compare(device, [(3, 5), (70, 3), (70, 5)], lambda c, a, b: d.matmul(c, a.T, b, 0.5, plus=c, beta=2.0))
        compare(device, [(3, 5), (3, 64), (5, 64), (1, 5)], lambda c, a, b, bias: d.matmul(c, a, b.T, plus=bias))


def spliced_taps(device):
    """A filter's three products, spliced on the side of the input and then on that of the output."""

    def filtered(x, weights, y, bias):
        taps = d.Spliced(8, 2 * x.cols, [(0, x[2:]), (x.cols, x[:8])])
        taps.project(y, weights, plus=bias)
        taps.add_product(y, weights)
        taps.squared_norms(bias[:, :2])
        d.assign(bias[:, :1], bias[:, 1:2], add=True)  # as only their sum is defined
        d.fill(bias[:, 1:2], 0.0)
        taps.weight_gradient(weights, y, 0.01, add=True)

    with patch("nnet.devices.taps._FEWEST_ROWS", 8):
        for inputs, outputs in ((3, 5), (5, 3)):
            compare(device, [(10, inputs), (outputs, 2 * inputs), (8, outputs), (1, outputs)], filtered)


def stored_as_bf16(device):
    """Each kind of program loads and stores it. A result that lies on a tie may round either way."""
    if BF16 not in device.storage_types:
        return
    selection = d.Selection.of([[2, 1], [0, -1], [4, 3], [-1, -1], [1, 1]], 5)

    def routine(x, down, sums, picked, y, weights):
        summed(x, out=(x, sums, None))
        column_scaled(x, down, out=(x, down))
        d.gather_rows(picked, x, selection, 0.5, add=True)
        d.matmul(y, picked, weights.T, 0.1, plus=y)

    shapes = (5, 9), (5, 1), (1, 9), (5, 9), (5, 3), (3, 9)
    compare(device, shapes, routine, halves=range(5), tolerance=2**-7)


def chain_passes(device):
    """The denominator's forward pass and the numerator's backward one, with the sums that give their occupancies."""
    check_gpu_forms(device)


SHAPES = {
    check.__name__: check
    for check in (
        elementwise,
        row_reductions,
        column_reductions,
        gathers_and_scatters,
        products,
        repeated_products,
        products_of_taps,
        batches,
        sums_in_several_rounds,
        tall_strips,
        long_sums,
        spliced_taps,
        stored_as_bf16,
        chain_passes,
    )
}


def plant(device: GpuDevice, right: str, wrong: str):
    """Spoil the last place where `right` stands in each program."""
    build = device._build
    device._build = lambda program: build(program._replace(body=wrong.join(program.body.rsplit(right, 1))))


if __name__ == "__main__":
    shape, *fault = sys.argv[1:]
    opened = d.get_device("opencl")
    assert "Oclgrind" in opened._hardware.name and opened.geometry.lanes > 1
    if fault:
        plant(opened, *fault)
    SHAPES[shape](opened)
    opened.synchronize()
