"""From Kaldi's chain egs to minibatches."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, located
from nnet.formats.chain_egs import ChainExample, ChainOutput
from nnet.formats.fst import read_fst
from nnet.formats.fst.lists import FstList
from nnet.formats.io.files import input_name
from nnet.formats.sparse import SparseMatrix
from nnet.indexes import pack, time_of
from nnet.network import Network
from nnet.objectives.base import Supervision
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph
from nnet.objectives.chain.objective import XENT
from nnet.objectives.chain.splitting import split_sequences
from nnet.training.data.egs import merge_ios, shape_of_ios
from nnet.training.data.minibatch import Minibatch, Rows, common_count

_NOT_FOR_THE_NETWORK = "__"  # starts the name of an input that no node reads
_OLD_POSTERIORS = "__LWF-posteriors"

log = logging.getLogger("nnet")


class ChainEgs:
    """The `EgsFormat` of nnet3-chain-get-egs and nnet3-chain-e2e-get-egs, merged or not."""

    kind = "chain"

    def __init__(
        self, network: Network, den_fst: str | Path, options: ChainOptions | None = None, model_name: str = "the model"
    ) -> None:
        self._network, self._model_name, self._den_name = network, model_name, input_name(den_fst)
        self._input_dims, self._output_dims = network.input_dims, network.output_dims
        if "output" not in self._output_dims:
            raise ConfigError(f"{model_name} has no node named 'output', but only {list(self._output_dims)}")
        self._context = network.context() if network.is_simple else (0, 0)
        self._has_warned = False
        fst = read_fst(den_fst)
        with located(self._den_name):
            graph = DenominatorGraph(fst, self._output_dims["output"], model_name)
        self.objective = ChainObjective(graph, options, self._lap)

    def _lap(self, part: str, direction: str) -> None:
        if self._network.profile:
            self._network.profile.lap(part, direction)

    def shape(self, example: ChainExample) -> Hashable:
        outputs = (
            (each.name, each.indexes.tobytes(), each.supervision.weight, each.supervision.e2e)
            for each in example.outputs
        )
        return shape_of_ios(example.inputs), *outputs

    def sequences(self, example: ChainExample) -> int:
        return example.outputs[0].supervision.num_sequences

    def frame_shift(self, example: ChainExample, epoch: int, archive_number: int) -> int:
        """With one output frame in three, the shifts -1, 0 and 1 take turns, so that all alignments are seen."""
        times = example.outputs[0].indexes[:: self.sequences(example), 1]
        inputs = [io.indexes[:, 1] for io in example.inputs if io.name == "input" and len(io.indexes)]
        if len(times) < 2 or not inputs:
            return 0
        factor = int(times[1] - times[0])
        shift = (epoch + archive_number + factor // 2) % factor - factor // 2
        spare_left = int(times[0] - inputs[0].min()) - self._context[0]
        spare_right = int(inputs[0].max() - times[-1]) - self._context[1]
        if not shift or -spare_right <= shift <= spare_left:
            return shift
        if not self._has_warned and min(spare_left, spare_right) >= 0:
            log.warning("some egs are not shifted, as that needs context beyond the model's: %d each side", factor // 2)
            self._has_warned = True
        return 0

    def merge(self, examples: Sequence[ChainExample], frame_shift: int) -> Minibatch:
        rows, sequences = merge_ios([example.inputs for example in examples])
        inputs = {
            name: Rows(keys if name == "ivector" else keys + pack(frame_shift), values)
            for name, (keys, values) in rows.items()
            if not name.startswith(_NOT_FOR_THE_NETWORK)
        }
        supervision = {}
        for outputs in zip(*(example.outputs for example in examples)):
            if (name := outputs[0].name) in supervision:
                raise ConfigError(f"the example has '{name}' twice")
            supervision[name] = self._supervision(outputs, rows.get(_OLD_POSTERIORS))
            common_count({sequences, supervision[name].sequences})
        minibatch = Minibatch(inputs, supervision, sequences).checked(self._input_dims, self._output_dims)
        self._check_context(minibatch)
        return minibatch

    def _supervision(
        self, outputs: Sequence[ChainOutput], old_posteriors: Rows | None
    ) -> Supervision[ChainSupervision]:
        """The supervision of one output, from all the examples."""
        first = outputs[0].supervision
        for output in outputs:
            self._check_pdfs(output)
        acceptors = FstList.joined(map(_acceptors, outputs))
        target = ChainSupervision(
            acceptors,
            first.frames_per_sequence,
            first.label_dim,
            weight=first.weight,
            deriv_weights=np.hstack([_deriv_weights(output) for output in outputs]),
            old_posteriors=_dense(old_posteriors.values) if old_posteriors else None,
            weigh_numerator=not first.e2e,
        )
        known = self.objective.graph.used_pdfs[-1] + 1
        if target.numerator.largest_pdf >= known:
            raise ConfigError(
                f"the egs have {first.label_dim} pdfs and use pdf {target.numerator.largest_pdf}, "
                f"but {self._den_name} has only {known}; they are not from the same tree"
            )
        target.numerator.tables(self._network.device)  # here, in the thread that reads ahead
        return Supervision(pack(outputs[0].indexes[:: first.num_sequences, 1]), len(acceptors), target)

    def _check_pdfs(self, output: ChainOutput) -> None:
        names, pdfs = [output.name], output.supervision.label_dim
        if self.objective.options.xent_regularize:
            names.append(output.name + XENT)
        for name in names:
            if name not in self._output_dims:
                needer = "the egs need" if name == output.name else "xent-regularize needs"
                raise ConfigError(f"{needer} the output '{name}', but {self._model_name} has {list(self._output_dims)}")
            if self._output_dims[name] != pdfs:
                raise ConfigError(
                    f"the egs have {pdfs} pdfs, but '{name}' of {self._model_name} has {self._output_dims[name]}"
                )

    def _check_context(self, minibatch: Minibatch) -> None:
        """The model's context is the most that any frame needs, so the planner has the last word."""
        if "input" not in minibatch.inputs or "output" not in minibatch.supervision:
            return
        given, wanted = time_of(minibatch.inputs["input"].keys), time_of(minibatch.supervision["output"].keys)
        (left, right), needed = (wanted[0] - given[0], given[-1] - wanted[-1]), self._context
        if left >= needed[0] and right >= needed[1]:
            return
        inputs = {name: rows.keys for name, rows in minibatch.inputs.items()}
        try:
            self._network.computation(inputs, self.objective.frames(minibatch.supervision))
        except ConfigError:
            raise ConfigError(
                f"the egs have {left} frames of left context and {right} of right, "
                f"but {self._model_name} needs {needed[0]} and {needed[1]}"
            ) from None


def _acceptors(output: ChainOutput) -> FstList:
    supervision = output.supervision
    if supervision.e2e:
        return FstList.of(supervision.fsts)
    return split_sequences(supervision.fsts[0], supervision.num_sequences, supervision.frames_per_sequence)


def _deriv_weights(output: ChainOutput) -> np.ndarray:
    """The weights by [frame, sequence]."""
    weights = np.ones(len(output.indexes), np.float32) if output.deriv_weights is None else output.deriv_weights
    return weights.reshape(-1, output.supervision.num_sequences)


def _dense(values: np.ndarray | SparseMatrix) -> np.ndarray:
    return values.to_dense() if isinstance(values, SparseMatrix) else values
