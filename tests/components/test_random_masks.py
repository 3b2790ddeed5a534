"""The distributions of the components that draw random numbers."""

import numpy as np
import pytest
from pytest import approx

from nnet import components as c


def mask_of(component, sequences=50, frames=200):
    return component.forward(np.ones((sequences, frames, component.input_dim)), rng=0)[0]


def test_dropout_drops_independently_and_scales_at_inference(device):
    dropout = c.DropoutComponent(dim=20, dropout_proportion=0.3, device=device)
    mask = mask_of(dropout)
    assert set(np.unique(mask)) == {0, 1} and mask.mean() == approx(0.7, abs=0.005)
    for axis in range(3):
        assert (mask * np.roll(mask, 1, axis)).mean() == approx(0.49, abs=0.005)
    assert dropout(np.ones((1, 20))) == approx(0.7)


def test_dropout_per_frame(device):
    mask = mask_of(c.DropoutComponent(dim=4, dropout_proportion=0.3, dropout_per_frame=True, device=device))
    assert (mask == mask[..., :1]).all() and mask.mean() == approx(0.7, abs=0.02)


def test_general_dropout_shares_its_mask_over_a_period_and_between_blocks(device):
    mask = mask_of(
        c.GeneralDropoutComponent(dim=20, block_dim=10, time_period=4, dropout_proportion=0.2, device=device)
    )
    cells = mask.reshape(50, 50, 4, 2, 10)
    assert (cells == cells[:, :, :1, :1]).all() and (cells[:, 0] != cells[:, 1]).any()
    assert np.unique(mask) == approx([0, 1.25]) and mask.mean() == approx(1, abs=0.015)


@pytest.mark.parametrize(("name", "dim"), [("GeneralDropout", "dim"), ("DropoutMask", "output_dim")])
def test_a_continuous_mask_is_uniform_about_one(name, dim, device):
    component = getattr(c, f"{name}Component")(dropout_proportion=0.25, continuous=True, device=device, **{dim: 100})
    assert np.quantile(mask_of(component, 200, 1), [0, 0.25, 0.5, 1]) == approx([0.5, 0.75, 1, 1.5], abs=0.015)


def test_lstm_gate_masks_never_drop_the_first_two_together(device):
    mask = mask_of(c.DropoutMaskComponent(output_dim=3, dropout_proportion=0.4, device=device))
    assert mask[..., :2].any(axis=-1).all() and mask.mean(axis=(0, 1)) == approx(0.6, abs=0.02)


def test_spec_augment_zeroes_one_band_of_uniform_width(device):
    mask = mask_of(c.GeneralDropoutComponent(dim=20, specaugment_max_proportion=0.4, device=device), 3000, 1)[:, 0]
    assert np.bincount((mask == 0).sum(axis=1)) / 3000 == approx(np.full(9, 1 / 9), abs=0.025)
    assert (mask != np.roll(mask, 1, 1)).sum(axis=1).max() == 2


def test_spec_augment_zeroes_short_runs_of_frames(device):
    masker = c.SpecAugmentTimeMaskComponent(dim=2, zeroed_proportion=0.25, time_mask_max_frames=10, device=device)
    mask = mask_of(masker, 50, 1000)[..., 0]
    edges = np.flatnonzero(np.diff(np.pad(mask, ((0, 0), (1, 1)), constant_values=1).ravel()))
    assert set(edges[1::2] - edges[::2]) == set(range(1, 11)) and 1 - mask.mean() == approx(0.26, abs=0.015)
