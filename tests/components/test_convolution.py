"""TimeHeightConvolutionComponent against its definition, in the shapes that it computes as filters over time."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nnet.components import Call, component_types
from nnet.components.contract.across_time import Taps
from nnet.devices import get_device
from nnet.devices.reference import ReferenceDevice


def convolution(device, times, heights, height_out, step, filters):
    return component_types()["TimeHeightConvolutionComponent"](
        device=device,
        rng=np.random.default_rng(0),
        offsets=";".join(f"{time},{height}" for time, height in product(times, heights)),
        height_in=height_out * step,
        height_out=height_out,
        height_subsample_out=step,
        num_filters_in=filters[0],
        num_filters_out=filters[1],
        bias_stddev=1.0,
        learning_rate=1.0,
        use_natural_gradient=False,
    )


def patch_places(component, starts, rows):
    """For each output row, height and weight, the place in x.ravel() that it reads, or -1 for a zero."""
    shape = rows + max(starts), component.height_in, component.num_filters_in
    places = np.pad(np.arange(np.prod(shape)).reshape(shape), [(0, 0), (3, 3), (0, 0)], constant_values=-1)
    heights = 3 + np.arange(component.height_out) * component.height_subsample_out
    start_of = dict(zip(component.time_offsets, starts))
    return np.concatenate([places[start_of[t] :][:rows, heights + h] for t, h in component.pairs], axis=2)


@given(
    times=st.sampled_from([(-1, 0, 1), (-2, 0), (-1, 0, 2)]),
    heights=st.sampled_from([(-1, 0, 1), (0, 1), (-2, -1, 0, 1, 2), (0,)]),
    height_out=st.sampled_from([10, 13, 20]),
    step=st.integers(1, 3),
    filters=st.sampled_from([(1, 5), (16, 19)]),
    rows=st.sampled_from([1, 3, 44]),
    sequences=st.sampled_from([1, 2]),
    margin=st.sampled_from([0, 0, 0, 2]),
)
@example(times=(-1, 0, 1), heights=(-1, 0, 1), height_out=20, step=1, filters=(16, 19), rows=44, sequences=2, margin=0)
def test_it_equals_a_product_with_patches(device, times, heights, height_out, step, filters, rows, sequences, margin):
    check_against_patches(device, times, heights, height_out, step, filters, rows, sequences, margin)


@given(
    times=st.sampled_from([(-1, 0, 1), (-2, 0), (0,)]),
    heights=st.sampled_from([(-1, 0, 1), (0, 2), (0,)]),
    step=st.integers(1, 3),
    rows=st.sampled_from([1, 7]),
    margin=st.sampled_from([0, 2]),
    most_numbers=st.sampled_from([1, 400, 1 << 26]),
)
def test_a_gpu_gathers_the_patches_in_runs_of_any_length(times, heights, step, rows, margin, most_numbers):
    device = ReferenceDevice("reference")
    device.prefers_large_products = True
    with patch("nnet.components.families.gathered_patches._MOST_NUMBERS", most_numbers):
        check_against_patches(device, times, heights, 5, step, (3, 4), rows, 2, margin)


def check_against_patches(device, times, heights, height_out, step, filters, rows, sequences, margin):
    component, rng = convolution(device, times, heights, height_out, step, filters), np.random.default_rng(1)
    starts = [(time - times[0]) * sequences for time in times]
    x, dx = rng.standard_normal((2, rows + starts[-1], component.input_dim))
    dy = rng.standard_normal((rows, height_out, filters[1]))
    weights, bias = component.linear_params.numpy(), component.bias_params.numpy()
    places = patch_places(component, starts, rows)
    patches = np.append(x, 0.0)[places]

    on_x, on_dx = (device.matrix(np.pad(array, [(0, 0), (margin, 0)]))[:, margin:] for array in (x, dx))
    y, call = device.empty(rows, component.output_dim), Call(True, rng, Taps(starts, rows))
    component.propagate(on_x, y, call)
    component.backprop(on_x, y, device.matrix(dy.reshape(rows, -1)), on_dx, component, call)

    added = np.zeros(x.size + 1)
    np.add.at(added, places, dy @ weights)
    gradient = np.einsum("rho,rhi->oi", dy, patches)
    np.testing.assert_allclose(y.numpy().reshape(dy.shape), patches @ weights.T + bias, atol=2e-5)
    np.testing.assert_allclose(on_dx.numpy(), dx + added[:-1].reshape(x.shape), atol=2e-5)
    np.testing.assert_allclose(component.linear_params.numpy(), weights + gradient, atol=5e-4)


@pytest.mark.parametrize("row", [0, 20, 21, 45])
def test_a_frame_reaches_only_the_outputs_that_read_it(row):
    device = get_device("cpu")
    component, x = convolution(device, (-1, 0, 1), (-1, 0, 1), 20, 1, (16, 16)), np.ones((46, 320))
    assert component._windows
    x[row] = np.nan
    y = device.empty(44, 320)
    component.propagate(device.matrix(x), y, Call(False, layout=Taps([0, 1, 2], 44)))
    assert np.flatnonzero(np.isnan(y.numpy()).any(axis=1)).tolist() == [t for t in range(44) if 0 <= row - t <= 2]
