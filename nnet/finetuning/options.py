"""The options of fine-tuning. Each is a keyword of `nnet.finetune` and a flag of nnet-finetune."""

from __future__ import annotations

from pathlib import Path

from nnet.corpora.options import CorpusOptions
from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.options import Seed, option

_TRAINING, _FORGETTING, _PERTURBATION, _RESULTS = "training", "against forgetting", "perturbation", "results"


class FinetuneOptions(CorpusOptions):
    """An option with `shapes_result=False` may change without training again."""

    num_epochs: int = option(0, "the most passes over the data; 0 chooses by its size", at_least=0, group=_TRAINING)
    repeats: int = option(
        0, "trainings whose weights are averaged; 0 chooses by the size of the data", at_least=0, group=_TRAINING
    )
    learning_rate: float = option(
        0.001, "at the start; it falls to a tenth by the last epoch", at_least=0, group=_TRAINING
    )
    max_param_change: float = option(
        0.25, "the longest step of the whole model; 0 for no limit", at_least=0, group=_TRAINING
    )
    minibatch_frames: int = option(
        0, "output frames in a minibatch; 0 chooses by the size of the data", at_least=0, group=_TRAINING
    )
    held_back: float = option(
        0.1,
        "the share of the data that picks the best epoch; half an hour at most",
        at_least=0,
        at_most=0.5,
        group=_TRAINING,
    )
    patience: int = option(
        3, "stop after so many epochs without a gain on that share; 0 never stops early", at_least=0, group=_TRAINING
    )
    denominator: str = option(
        "auto",
        "the source of the denominator graph; auto is the folder's den.fst, or else transcripts",
        choices=("auto", "mixed", "lexicon", "transcripts", "loop"),
        group=_TRAINING,
    )
    xent_regularize: float = option(
        0.1, "the weight of the cross-entropy branch, if the model has one", at_least=0, group=_TRAINING
    )
    dropout: float = option(
        0.15, "the proportion in the model's general dropout layers, if any", at_least=0, at_most=0.5, group=_TRAINING
    )
    precision: str = option(
        "float32", "of the matrix products in training; tf32 is for CUDA", choices=TRAINING_PRECISIONS, group=_TRAINING
    )
    srand: Seed = option(0, "the seed of all that is random", group=_TRAINING)

    general: Path | None = option(
        None, "other people's audio, with no transcripts, on which the model is to stay as it was", group=_FORGETTING
    )
    interpolation: float | None = option(
        None,
        "the trained weights' share in the result; the rest is the original's (default: 0.8, or 1 with --general)",
        at_least=0,
        at_most=1,
        group=_FORGETTING,
        shapes_result=False,
    )
    keep_batchnorm_stats: bool = option(
        True, "normalise by the original's statistics, and leave them as they are", group=_FORGETTING
    )
    penalty: float = option(
        0.0, "the pull towards the original's posteriors on the new audio", at_least=0, group=_FORGETTING
    )

    speed_perturbation: float = option(
        0.1, "train at 1 - this, 1 and 1 + this times the speed", at_least=0, at_most=0.5, group=_PERTURBATION
    )
    volume_perturbation: float = option(
        9.0, "train at up to so many decibels louder and softer", at_least=0, at_most=60, group=_PERTURBATION
    )
    pauses: float = option(
        1.5, "add up to so many seconds of quiet around the speech", at_least=0, at_most=10, group=_PERTURBATION
    )

    adapt_lm: bool = option(
        False,
        "also mix the transcripts into the language model, which then gives them away",
        group=_RESULTS,
        shapes_result=False,
    )
    score: bool = option(
        True, "with the vosk extra, decode the held-back part before and after", group=_RESULTS, shapes_result=False
    )
    test: tuple[Path, ...] = option(
        (), "transcribed audio to score before and after; this may be repeated", group=_RESULTS, shapes_result=False
    )
    grammar: Path | None = option(
        None, "for scoring, the only phrases to listen for, one on each line", group=_RESULTS, shapes_result=False
    )
    checkpoint_interval: float = option(
        60.0, "seconds between checkpoints", at_least=0, group=_RESULTS, shapes_result=False
    )
    restart: bool = option(False, "train afresh, whatever an earlier run left", group=_RESULTS, shapes_result=False)
    plot: bool = option(
        False, "draw learning-curve.png; this needs the plot extra", group=_RESULTS, shapes_result=False
    )

    @property
    def trained_share(self) -> float:
        """Rehearsal keeps a model general, so it then needs none of the original's weights."""
        if self.interpolation is not None:
            return self.interpolation
        return 1.0 if self.general else 0.8
