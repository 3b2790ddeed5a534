"""The flags of compute-kaldi-pitch-feats and process-kaldi-pitch-feats, with Kaldi's defaults."""

from __future__ import annotations

from functools import partial

from nnet.errors import ConfigError
from nnet.options import option
from nnet.speech.audio.samples import MAX_RATE, MIN_RATE, checked_rate
from nnet.speech.features.options import FrameOptions

_MOST = 10_000  # frames of context or latency, and samples in a frame
_option = partial(option, group="pitch")


class RawPitchOptions(FrameOptions):
    """The flags of compute-kaldi-pitch-feats, which gives each frame's NCCF and its pitch in Hz."""

    preemphasis_coefficient: float = _option(0.0, "subtract this much of the sample before", at_least=0, at_most=1)
    min_f0: float = _option(50.0, "the lowest pitch, in Hz", at_least=1)
    max_f0: float = _option(400.0, "the highest pitch", above=0)
    soft_min_f0: float = _option(10.0, "how much low pitches are avoided", at_least=0, at_most=1000)
    penalty_factor: float = _option(0.1, "the cost of a change of pitch", at_least=0, at_most=1e6)
    delta_pitch: float = _option(0.005, "the relative step between the pitches that are tried", above=0, at_most=1)
    lowpass_cutoff: float = _option(1000.0, "what is kept of the signal, in Hz", at_least=10)
    lowpass_filter_width: int = _option(1, "zeros of the low-pass sinc, on each side", at_least=1, at_most=100)
    resample_frequency: float = _option(4000.0, "the rate of the analysis", at_least=MIN_RATE, at_most=MAX_RATE)
    upsample_filter_width: int = _option(5, "zeros of the sinc that interpolates the NCCF", at_least=1, at_most=100)
    nccf_ballast: float = _option(7000.0, "more makes quiet frames count for less", at_least=0, at_most=1e12)
    nccf_ballast_online: bool = _option(False, "take each frame's ballast only from the signal up to that frame")
    frames_per_chunk: int = _option(0, "feed the tracker so many frames at once; 0 is all", at_least=0, at_most=_MOST)
    simulate_first_pass_online: bool = _option(False, "give each frame as a decoder first reads it")
    max_frames_latency: int = _option(0, "frames that a decoder waits for the pitch to settle", at_least=0)
    recompute_frame: int = _option(500, "the frame at which those before it are searched again", at_least=1)

    def check(self) -> None:
        checked_rate(self.sample_frequency)
        checked_rate(self.resample_frequency)
        if self.shift < 1 or self.window_size < 2 or self.window_size + self.resample_frequency / self.min_f0 > _MOST:
            sizes = f"{self.window_size} and {self.shift} samples at --resample-frequency"
            raise ConfigError(f"--frame-length and --frame-shift are {sizes}; expected 2 to {_MOST}, and 1 or more")
        if self.min_f0 >= self.max_f0:
            raise ConfigError(f"--min-f0={self.min_f0:g} must be below --max-f0={self.max_f0:g}")
        if 2 * self.lowpass_cutoff > min(self.rate, self.resample_frequency):
            raise ConfigError("--lowpass-cutoff is over half of --resample-frequency or --sample-frequency")
        if self.simulate_first_pass_online and not self.frames_per_chunk:
            raise ConfigError("--simulate-first-pass-online needs --frames-per-chunk")

    @property
    def framed_rate(self) -> int:
        return int(self.resample_frequency)

    @property
    def top_freq(self) -> float:
        return self.lowpass_cutoff

    @property
    def dim(self) -> int:
        return 2


class PitchOptions(RawPitchOptions):
    """The flags of compute-and-process-kaldi-pitch-feats, as keywords with underscores: what a pitch.conf holds."""

    IGNORED_FLAGS = frozenset({"srand"})

    add_pov_feature: bool = _option(True, "give a measure of voicing")
    pov_scale: float = _option(2.0, "multiply the voicing by this")
    pov_offset: float = _option(0.0, "add this to the voicing")
    add_normalized_log_pitch: bool = _option(True, "give the log pitch, less its mean over the voiced frames nearby")
    pitch_scale: float = _option(2.0, "multiply the normalised log pitch by this")
    normalization_left_context: int = _option(75, "frames before each that are in its mean", at_least=0, at_most=_MOST)
    normalization_right_context: int = _option(
        75, "frames after it; a stream waits for them", at_least=0, at_most=_MOST
    )
    add_delta_pitch: bool = _option(True, "give the slope of the log pitch")
    delta_window: int = _option(2, "frames on each side that give the slope", at_least=1, at_most=999)
    delta_pitch_noise_stddev: float = _option(0.005, "noise added to the slope, seeded by the key", at_least=0)
    delta_pitch_scale: float = _option(10.0, "multiply the slope by this")
    add_raw_log_pitch: bool = _option(False, "give the log pitch itself")
    delay: int = _option(0, "frames by which the pitch features are late", at_least=0, at_most=_MOST)

    def check(self) -> None:
        super().check()
        if not self.dim:
            raise ConfigError("no pitch feature is asked for: every --add-* flag is false")

    @property
    def dim(self) -> int:
        return self.add_pov_feature + self.add_normalized_log_pitch + self.add_delta_pitch + self.add_raw_log_pitch
