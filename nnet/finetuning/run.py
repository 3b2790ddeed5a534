"""Fine-tuning from start to finish. See docs/finetuning.md."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

import numpy as np

from nnet.corpora.problems import Problems
from nnet.devices import Device
from nnet.errors import ConfigError, options_of
from nnet.finetuning.examples import hold_back, select_examples
from nnet.finetuning.minibatches import UtteranceSource
from nnet.finetuning.objective import FinetuneObjective, make_denominator
from nnet.finetuning.options import FinetuneKeywords, FinetuneOptions
from nnet.finetuning.out_folder import OutFolder
from nnet.finetuning.report import FinetuneReport, TranscriptCheck, count_reasons, report_data, report_errors
from nnet.network import Network
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks, join_job
from nnet.training.trainer import fit
from nnet.words.alignment.aligner import Aligner
from nnet.words.matched_corpus import open_material
from nnet.words.recognition.scoring import read_grammar

log = logging.getLogger("nnet")

_WANTED_STEPS = 400
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 20
_RATE_DECAY = 0.1
# What shapes the result, besides the trainer's own options; a run cannot resume with other values.
_LASTING = ("minibatch_frames", "held_back", "denominator", "penalty", "speed_perturbation", "volume_perturbation")


def finetune(
    model_dir: str | Path,
    data: str | Path,
    out_dir: str | Path,
    *,
    lexicon: str | Path | None = None,
    grammar: str | Path | None = None,
    device: str | Device = "cpu",
    channel: int = -1,
    allow_pipes: bool | None = None,
    mpi: bool = False,
    **options: Unpack[FinetuneKeywords],
) -> FinetuneReport:
    """Fine-tune a chain model's folder on transcribed audio, and write a whole new folder.

    Args:
        model_dir: the model, with its decoding graph. It is not changed.
        data: a Kaldi data folder, a CSV or TSV manifest, or a folder of audio with a .txt beside each file.
        out_dir: the new folder. An unfinished run in it is resumed.
        lexicon: a file with, on each line, a word that the model lacks and its words that sound so.
        grammar: for the word error rate, a file of the only phrases to listen for.
        **options: nnet-finetune's other flags, with underscores.
    """
    ranks = join_job() if mpi else Ranks()
    out = OutFolder(Path(out_dir), Path(model_dir))
    with ExitStack() as stack:
        with ranks.starting():
            settings, problems = options_of(FinetuneOptions, options), Problems()
            with problems.noted():
                out.check()
            reading = open_material(
                Path(model_dir),
                Path(data),
                problems,
                lexicon=lexicon,
                channel=channel,
                allow_pipes=allow_pipes,
                device=device,
            )
            material = stack.enter_context(reading)
            phrases = read_grammar(grammar, material)
            material.pronounce()
            selection = select_examples(material)
            if len(selection.usable) < 2:
                material.warn_of_unknown_words()
                raise ConfigError(
                    f"{data}: fine-tuning needs two utterances or more, and {len(selection.usable)} can be used; "
                    f"it dropped {count_reasons(selection.dropped)}"
                )
            training, held_back = hold_back(selection.usable, settings.held_back, settings.srand)
            if ranks.rank == 0:
                out.create()
                report_data(out, material, training, held_back, selection.dropped)
            graph, bigram = make_denominator(settings.denominator, material.language, selection.usable)

            network, original = material.folder.network, material.folder.network.copy()
            source = UtteranceSource(material, training, bigram, settings, perturb=True)
            steps_in_epoch = len(source.epoch(0))
            # Training teaches the model to reject only what the denominator allows, so only that may compete.
            check = TranscriptCheck(out, Aligner(material, bigram), selection.usable, steps_in_epoch)

        outcome = fit(
            network,
            source,
            FinetuneObjective(graph, original, settings.penalty),
            _train_options(settings, steps_in_epoch),
            valid=UtteranceSource(material, held_back, bigram, settings, perturb=False),
            outputs=["output"],
            out=out.run,
            callback=check.after_epoch if ranks.rank == 0 else None,
            ranks=ranks,
            settings={name: getattr(settings, name) for name in _LASTING},
        )
        dropped = {each.key: each.reason for each in selection.dropped}
        report = FinetuneReport(outcome.best_epoch or 0, dict(material.unknown_words()), dropped)
        if ranks.rank == 0:
            if report.best_epoch == 0:
                log.warning("no epoch was better than the original on the held-back part: its weights are unchanged")
            else:
                _interpolate(network, original, settings.interpolation)
            out.write_model(network, material.folder.layout.network)
            log.info("wrote the model folder %s", out.path)
            report.suspects = check.report()
            if settings.score:
                report.before, report.after = report_errors(out, material, held_back, phrases)
        return report


def _train_options(settings: FinetuneOptions, steps_in_epoch: int) -> TrainOptions:
    usual_epochs = int(np.clip(round(_WANTED_STEPS / steps_in_epoch), _FEWEST_EPOCHS, _MOST_EPOCHS))
    return TrainOptions(
        num_epochs=settings.num_epochs or usual_epochs,
        learning_rate=settings.learning_rate,
        final_learning_rate=settings.learning_rate * _RATE_DECAY or None,
        max_param_change=settings.max_param_change,
        l2_regularize_factor=0.0,  # it would pull towards zero, and so away from the original
        keep_batchnorm_stats=settings.keep_batchnorm_stats,
        keep_best=True,
        patience=settings.patience,
        precision=settings.precision,
        srand=settings.srand,
        checkpoint_interval=settings.checkpoint_interval,
        restart=settings.restart,
        plot=settings.plot,
    )


def _interpolate(network: Network, original: Network, share: float) -> None:
    """Leave the network at `share` of the way from the original. What training did not change stays exactly so."""
    before = original.weights()
    mixed = {
        name: {key: before[name][key] + share * (array - before[name][key]) for key, array in arrays.items()}
        for name, arrays in network.weights().items()
        if name in network.updatable()
    }
    network.set_weights(mixed)
