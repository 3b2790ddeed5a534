"""The constant arrays of MFCC and filterbank features: the window, the mel filters and the cosine transform."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError
from nnet.speech.features.options import CepstralOptions, FeatureOptions, MfccOptions


def window(options: FeatureOptions) -> np.ndarray:
    angle = np.linspace(0, 2 * np.pi, options.window_size)
    hann = 0.5 - 0.5 * np.cos(angle)
    blackman = options.blackman_coeff
    windows = {
        "povey": hann**0.85,
        "hanning": hann,
        "hamming": 0.54 - 0.46 * np.cos(angle),
        "sine": np.sin(angle / 2),
        "blackman": blackman - 0.5 * np.cos(angle) + (0.5 - blackman) * np.cos(2 * angle),
        "rectangular": np.ones_like(angle),
    }
    return windows[options.window_type].astype(np.float32)


def _mel(hertz: ArrayLike) -> np.ndarray:
    """Rounded to float32 at each step, as Kaldi does: a filter's weights are small differences of these."""
    ratio = 1 + np.asarray(hertz, np.float32) / 700
    return 1127 * np.log(ratio, dtype=np.float64).astype(np.float32)


def _hertz(mel: np.ndarray) -> np.ndarray:
    return 700 * (np.exp(mel / 1127) - 1)


def _warped(hertz: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """Divide frequencies by the warp factor between two bends, and join those to the fixed ends of the band."""
    warp = options.vtln_warp
    high = options.vtln_high if options.vtln_high >= 0 else options.rate / 2 + options.vtln_high
    lower_bend, upper_bend = options.vtln_low * max(1, warp), high * min(1, warp)
    if not (options.low_freq < options.vtln_low and lower_bend < upper_bend and high < options.top_freq):
        band = f"{options.low_freq:g} to {options.top_freq:g} Hz"
        raise ConfigError(f"--vtln-low and --vtln-high ({options.vtln_low:g} and {high:g} Hz) must lie inside {band}")
    before = [options.low_freq, lower_bend, upper_bend, options.top_freq]
    after = [options.low_freq, lower_bend / warp, upper_bend / warp, options.top_freq]
    return np.interp(hertz, before, after)


def _corners(options: FeatureOptions) -> np.ndarray:
    """In mels: the start of the first filter, the peak of each, and the end of the last."""
    low, high = _mel(options.low_freq), _mel(options.top_freq)
    corners = low + np.arange(options.num_mel_bins + 2, dtype=np.float32) * ((high - low) / (options.num_mel_bins + 1))
    return corners if options.vtln_warp == 1 else _mel(_warped(_hertz(corners), options))


def mel_peaks(options: FeatureOptions) -> np.ndarray:
    """In Hz."""
    return _hertz(_corners(options)[1:-1])


def mel_filters(options: FeatureOptions) -> np.ndarray:
    """[FFT bins, mel bins]: triangles that are evenly spaced in mels, each from one neighbour's peak to the other's."""
    corners = _corners(options)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bin_width = np.float32(options.rate / options.fft_size)
    mels = _mel(bin_width * np.arange(options.fft_size // 2 + 1, dtype=np.float32))[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        filters = np.maximum(np.minimum((mels - left) / (peak - left), (right - mels) / (right - peak)), 0)
    filters[-1] = 0  # Kaldi leaves out the Nyquist frequency
    if not (filters.max(axis=0) > 0).all():
        cause = f"some filter would hold none of the {len(filters)} frequencies of a frame"
        raise ConfigError(f"--num-mel-bins={options.num_mel_bins} is too many: {cause}")
    return filters


def cepstral_transform(options: MfccOptions) -> np.ndarray:
    """[mel bins, coefficients]: the orthonormal DCT-II, and then the lifter."""
    bins, orders = options.num_mel_bins, np.arange(options.num_ceps)
    transform = np.sqrt(2 / bins) * np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, orders))
    if not options.htk_compat:  # HTK's C0 is sqrt(2) times the orthonormal one
        transform[:, 0] /= np.sqrt(2)
    return (transform * lifter(options)).astype(np.float32)


def lifter(options: CepstralOptions) -> np.ndarray:
    """What each cepstral coefficient is multiplied by."""
    orders, size = np.arange(options.num_ceps), options.cepstral_lifter
    return 1 + 0.5 * size * np.sin(np.pi * orders / size) if size else np.ones(len(orders))
