"""The flags of compute-mfcc-feats, compute-fbank-feats and compute-plp-feats, with Kaldi's defaults."""

from __future__ import annotations

import numpy as np

from nnet.errors import ConfigError
from nnet.options import Options, option
from nnet.speech.audio.samples import MAX_RATE, MIN_RATE, checked_rate

WINDOWS = ("povey", "hamming", "hanning", "sine", "blackman", "rectangular")
_MAX_WINDOW = 1 << 16  # samples


class FrameOptions(Options):
    """What all features share."""

    sample_frequency: float = option(
        16000.0, "the sample rate, in Hz, at which features are made", at_least=MIN_RATE, at_most=MAX_RATE
    )
    allow_downsample: bool = option(False, "resample audio of a higher rate")
    allow_upsample: bool = option(False, "resample audio of a lower rate")
    frame_length: float = option(25.0, "in milliseconds", at_least=0, at_most=10_000)
    frame_shift: float = option(10.0, "in milliseconds", at_least=0, at_most=10_000)
    snip_edges: bool = option(True, "make only frames that fit; if false, centre them, and extend the signal")

    @property
    def rate(self) -> int:
        return int(self.sample_frequency)

    @property
    def framed_rate(self) -> int:
        """The rate of the signal that is cut into frames."""
        return self.rate

    @property
    def window_size(self) -> int:
        """In samples, as is `shift`."""
        return int(self.framed_rate * 0.001 * float(np.float32(self.frame_length)))

    @property
    def shift(self) -> int:
        return int(self.framed_rate * 0.001 * float(np.float32(self.frame_shift)))

    @property
    def top_freq(self) -> float:
        """The highest frequency, in Hz, that the features depend on."""
        raise NotImplementedError

    @property
    def dim(self) -> int:
        raise NotImplementedError


class FeatureOptions(FrameOptions):
    """What the features of a mel spectrum share."""

    IGNORED_FLAGS = frozenset({"debug-mel", "max-feature-vectors"})

    dither: float = option(
        1.0, "the standard deviation of noise added to each frame, seeded by the key", at_least=0, at_most=32768
    )
    remove_dc_offset: bool = option(True, "subtract each frame's mean")
    preemphasis_coefficient: float = option(0.97, "subtract this much of the sample before", at_least=0, at_most=1)
    window_type: str = option("povey", ", ".join(WINDOWS), choices=WINDOWS)
    blackman_coeff: float = option(0.42, "the constant of the Blackman window", at_least=-10, at_most=10)
    round_to_power_of_two: bool = option(True, "pad each frame with zeros to a power of two")
    num_mel_bins: int = option(23, "the number of triangular filters", at_least=3, at_most=4096)
    low_freq: float = option(20.0, "where the first filter starts, in Hz", at_least=0)
    high_freq: float = option(0.0, "where the last filter ends; if not positive, relative to the Nyquist frequency")
    vtln_warp: float = option(1.0, "the factor of vocal tract length normalisation", at_least=0.1, at_most=10)
    vtln_low: float = option(100.0, "the lower bend of the warping function, in Hz")
    vtln_high: float = option(-500.0, "its upper bend; if negative, relative to the Nyquist frequency")
    use_energy: bool = option(False, "give the log energy: as a column of fbank")
    raw_energy: bool = option(True, "measure the energy before pre-emphasis and the window")
    energy_floor: float = option(0.0, "the least energy")
    htk_compat: bool = option(False, "put the energy or C0 last, as HTK does")

    def check(self) -> None:
        checked_rate(self.sample_frequency)
        if self.shift < 1 or not 2 <= self.window_size <= _MAX_WINDOW:
            sizes = f"{self.window_size} and {self.shift} samples"
            raise ConfigError(
                f"--frame-length and --frame-shift are {sizes}; expected 2 to {_MAX_WINDOW}, and 1 or more"
            )
        if not self.low_freq < self.top_freq <= self.rate / 2:
            band = f"{self.low_freq:g} to {self.top_freq:g} Hz"
            raise ConfigError(
                f"--low-freq and --high-freq give {band}, which is no band within 0 to {self.rate / 2:g} Hz"
            )

    @property
    def fft_size(self) -> int:
        return 1 << (self.window_size - 1).bit_length() if self.round_to_power_of_two else self.window_size

    @property
    def top_freq(self) -> float:
        return self.high_freq if self.high_freq > 0 else self.rate / 2 + self.high_freq


class CepstralOptions(FeatureOptions):
    """What MFCC and PLP features share."""

    use_energy: bool = option(True, "give the log energy: in place of C0 (the default), or as a column of fbank")
    num_ceps: int = option(13, "mfcc, plp: the number of coefficients, C0 included", at_least=1)
    cepstral_lifter: float = option(22.0, "mfcc, plp: the constant that scales up the higher ones; 0 for none")

    @property
    def dim(self) -> int:
        return self.num_ceps


class MfccOptions(CepstralOptions):
    """The flags of compute-mfcc-feats, as keywords with underscores, and with its defaults."""

    def check(self) -> None:
        super().check()
        if self.num_ceps > self.num_mel_bins:
            raise ConfigError(f"--num-ceps={self.num_ceps} is more than --num-mel-bins={self.num_mel_bins}")


class PlpOptions(CepstralOptions):
    """The flags of compute-plp-feats, as keywords with underscores, and with its defaults."""

    lpc_order: int = option(12, "plp: the order of the linear prediction", at_least=1, at_most=1000)
    compress_factor: float = option(0.33333, "plp: the power that turns energy into loudness", above=0, at_most=1)
    cepstral_scale: float = option(1.0, "plp: multiply the coefficients by this")

    def check(self) -> None:
        super().check()
        if self.num_ceps > self.lpc_order + 1:
            raise ConfigError(f"--num-ceps={self.num_ceps} is more than --lpc-order={self.lpc_order} can give")


class FbankOptions(FeatureOptions):
    """The flags of compute-fbank-feats, as keywords with underscores, and with its defaults."""

    use_log_fbank: bool = option(True, "fbank: give the logarithms of the filters' outputs")
    use_power: bool = option(True, "fbank: filter the power spectrum; if false, the magnitudes")

    @property
    def dim(self) -> int:
        return self.num_mel_bins + int(self.use_energy)


FEATURE_TYPES: dict[str, type[FeatureOptions]] = {"mfcc": MfccOptions, "fbank": FbankOptions, "plp": PlpOptions}
