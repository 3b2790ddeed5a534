"""Fine-tuning from start to finish. See docs/finetuning.md."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.components.contract.protocols import HasDropout
from nnet.corpora.problems import Problems
from nnet.devices import Device
from nnet.finetuning import upgrade
from nnet.finetuning.averaging import set_to_mean
from nnet.finetuning.examples import sentences_outside
from nnet.finetuning.inputs import RunInputs, open_inputs
from nnet.finetuning.language_model import log_report
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.planning import plan_run
from nnet.finetuning.records import RunRecord, RunRecords
from nnet.finetuning.report import FinetuneReport, log_closing_words, measure_errors
from nnet.finetuning.training import Training
from nnet.finetuning.tuned_folder import TunedFolder
from nnet.formats.io.jobs import job
from nnet.network import Network, read
from nnet.training.ranks import Ranks, join_job
from nnet.words.adapting.graphs import adapt_graphs
from nnet.words.adapting.options import AdaptLmOptions

if TYPE_CHECKING:
    from nnet.keywords import FinetuneKeywords

log = logging.getLogger("nnet")

_ADAPTING = AdaptLmOptions(text_weight=0.25)  # transcripts are a small sample of what a speaker will say


@job()
def finetune(
    model_dir: str | Path,
    data: str | Path,
    out_dir: str | Path,
    *,
    device: str | Device = "cpu",
    mpi: bool = False,
    **options: Unpack[FinetuneKeywords],
) -> FinetuneReport:
    """Fine-tune a chain model's folder on transcribed audio, and write a whole new folder.

    Args:
        model_dir: the model, with its decoding graph. It is not changed.
        data: recordings with transcripts, in any of the layouts of docs/corpora.md.
        out_dir: the new folder. The run's records go beside it, in `out_dir.run`; an unfinished run there is resumed.
        **options: nnet-finetune's flags, with underscores: `num_epochs=5`, `test=["calls", "clean"]`.
    """
    ranks = join_job() if mpi else Ranks()
    is_first = ranks.rank == 0
    records = RunRecords(Path(out_dir))
    tuned = TunedFolder(Path(out_dir), records)
    with ExitStack() as stack:
        with ranks.starting():
            settings, problems = FinetuneOptions.from_keywords(options), Problems()
            if is_first:
                with problems.noted():
                    tuned.require_apart_from(Path(model_dir))
                    upgrade.move_records(tuned.path, records)
                    records.require_ours()
                    tuned.require_replaceable()
            inputs = open_inputs(Path(model_dir), Path(data), settings, device, problems, stack)
            plan = None
            if is_first:
                tuned.require_apart_from(*inputs.corpus.folder.layout.decoder_files())
                stack.enter_context(records.locked())
                plan = plan_run(inputs, records), records.trained_network.exists()
        plan = ranks.share(plan)[0]
        assert plan
        record, is_trained = plan

        original = inputs.corpus.folder.network.copy()
        if is_trained:
            log.info("%s was trained with these settings, and is used again", records.trained_network)
        else:
            with ranks.starting():
                training = Training(inputs, original, record, records, ranks)
            training.run()

        report = FinetuneReport.of(record)
        if is_first:
            _write_model(inputs, record, original, read(records.trained_network), tuned)
            measure_errors(report, inputs, record, tuned.path, records)
            log_closing_words(report, inputs.options)
        return report


def _write_model(inputs: RunInputs, record: RunRecord, original: Network, trained: Network, tuned: TunedFolder) -> None:
    layout = inputs.corpus.folder.layout
    set_to_mean(trained, [trained], original, inputs.options.trained_share)
    for name, component in trained.components.items():  # a run that stops early leaves its dropout on
        if isinstance(component, HasDropout) and isinstance(first := original.components[name], HasDropout):
            component.dropout_proportion = first.dropout_proportion
    with tuned.building(layout, inputs.model_files) as draft:
        trained.write(draft / layout.network.relative_to(layout.folder))
        if inputs.options.adapt_lm:
            sentences = sentences_outside(record.held_back, inputs.corpus.utterances)
            graphs = draft / layout.graph().parent.relative_to(layout.folder)
            log_report(adapt_graphs(inputs.corpus.language, sentences, [], graphs, _ADAPTING))
    log.info("wrote the model folder %s", tuned.path)
