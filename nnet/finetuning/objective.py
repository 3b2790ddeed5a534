"""The objective of fine-tuning: LF-MMI on transcribed audio, and closeness to the original model on general audio.

Write `numerator` and `denominator` for the pdfs' posteriors in those graphs, and `original` for their posteriors in
the denominator graph by the original model's outputs. On transcribed audio, the derivative by the outputs is

    (numerator - denominator) + penalty * (original - denominator)

where the penalty is the "learning without forgetting" of Hadian and Gorin (arXiv 2110.07055). General audio has no
transcripts. Its objective is minus the KL divergence between the two models' distributions over the graph's paths,

    sum(original * (outputs - original outputs)) - log p(all paths) + log p(all paths by the original)

which is 0 for the original itself, and has the derivative `original - denominator`.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.devices import Expr, Matrix, clip, contiguous, kernel, total
from nnet.errors import located
from nnet.finetuning.options import FinetuneOptions
from nnet.formats.fst import read_fst
from nnet.formats.io.stream import Array
from nnet.indexes import Keys
from nnet.network import Network
from nnet.objectives.base import ObjectiveResult, Supervision, Term
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph
from nnet.objectives.chain.denominator import OUTPUT_LIMIT, Denominator
from nnet.training.data.minibatch import Minibatch, Rows
from nnet.training.step.evaluation import forward
from nnet.words.alignment.graphs import normalised
from nnet.words.lexicon.language import Language
from nnet.words.matched_corpus import Transcribed

log = logging.getLogger("nnet")

GENERAL = "general"  # the name of the general audio's term

_LEAK, _OUTPUT_L2 = 0.1, 5e-5  # as in Kaldi's recipes


class FinetuneTarget(NamedTuple):
    chain: ChainSupervision | None  # None for general audio
    lengths: Array  # the output frames of each sequence
    inputs: Mapping[str, Rows]  # for the original network


def make_denominator(
    kind: str, language: Language, utterances: Sequence[Transcribed]
) -> tuple[DenominatorGraph, Array | None]:
    """The graph, and its bigram of phones if that is known."""
    phonetics = language.phonetics
    num_pdfs = phonetics.units.num_pdfs
    if kind == "auto" and (path := language.find("den.fst")):
        log.info("using the denominator graph %s", path)
        with located(str(path)):
            return DenominatorGraph(read_fst(path), num_pdfs), None
    if kind == "loop":
        return DenominatorGraph(phonetics.pdf_loop(), num_pdfs), None

    if kind == "lexicon":
        bigram = language.lexicon_bigram()
    else:
        bigram = phonetics.bigram(language.sentence(utterance.words) for utterance in utterances)
        if kind == "mixed":
            bigram = normalised(bigram + language.lexicon_bigram())
    fst = phonetics.denominator(bigram)
    log.info("the denominator graph has %d states and %d arcs", fst.num_states, fst.num_arcs)
    return DenominatorGraph(fst, num_pdfs), bigram


class _Posteriors(NamedTuple):
    of_pdfs: Matrix  # like the outputs, with zeros in the rows that are padding
    log_prob: Matrix  # 1 x 1, of all paths


@kernel
def _expected_gain(posteriors: Expr, outputs: Expr, original_outputs: Expr) -> Expr:
    gain = clip(outputs, -OUTPUT_LIMIT, OUTPUT_LIMIT) - clip(original_outputs, -OUTPUT_LIMIT, OUTPUT_LIMIT)
    return total(posteriors * gain)


@kernel
def _minus_divergence(expected_gain: Expr, log_prob: Expr, original_log_prob: Expr) -> Expr:
    return expected_gain - log_prob + original_log_prob


@kernel
def _difference(a: Expr, b: Expr) -> Expr:
    return a - b


class FinetuneObjective:
    """The first term is LF-MMI's alone, so that epochs are compared by how well they fit the transcripts."""

    def __init__(
        self, graph: DenominatorGraph, general_graph: DenominatorGraph, original: Network, options: FinetuneOptions
    ) -> None:
        has_xent = options.xent_regularize and original.output_dims.get("output-xent") == graph.pdfs
        self.outputs = ["output", "output-xent"] if has_xent else ["output"]
        chain_options = ChainOptions(
            l2_regularize=_OUTPUT_L2,
            leaky_hmm_coefficient=_LEAK,
            xent_regularize=options.xent_regularize if has_xent else 0.0,
            lwf_den_scale=options.penalty,
        )
        self._chain, self._original, self._penalty = ChainObjective(graph, chain_options), original, options.penalty
        self._denominator, self._general_denominator = Denominator(graph, _LEAK), Denominator(general_graph, _LEAK)

    def frames(self, supervision: Mapping[str, Supervision[FinetuneTarget]]) -> dict[str, Keys]:
        keys, _, target = supervision["output"]
        return dict.fromkeys(self.outputs if target.chain else ["output"], keys)

    def __call__(
        self,
        outputs: Mapping[str, Matrix],
        supervision: Mapping[str, Supervision[FinetuneTarget]],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        keys, sequences, target = supervision["output"]
        if target.chain is None:
            return self._rehearse(contiguous(outputs["output"]), keys, target, differentiate)
        chain = target.chain
        if differentiate and self._penalty:
            original = _posteriors(self._denominator, self._original_outputs(keys, target), target.lengths)
            chain = copy.copy(chain)  # so that the minibatch holds no memory of the device
            chain.old_posteriors = original.of_pdfs
        return self._chain(outputs, {"output": Supervision(keys, sequences, chain)}, differentiate)

    def _rehearse(self, outputs: Matrix, keys: Keys, target: FinetuneTarget, differentiate: bool) -> ObjectiveResult:
        original_outputs = self._original_outputs(keys, target)
        original = _posteriors(self._general_denominator, original_outputs, target.lengths)
        tuned = _posteriors(self._general_denominator, outputs, target.lengths)
        value = outputs.device.empty(1, 1)
        _expected_gain(original.of_pdfs, outputs, original_outputs, out=value)
        _minus_divergence(value, tuned.log_prob, original.log_prob, out=value)
        terms = {GENERAL: Term(value, float(target.lengths.sum()))}
        if not differentiate:
            return ObjectiveResult(terms, {})
        _difference(original.of_pdfs, tuned.of_pdfs, out=tuned.of_pdfs)
        return ObjectiveResult(terms, {"output": tuned.of_pdfs})

    def _original_outputs(self, keys: Keys, target: FinetuneTarget) -> Matrix:
        minibatch = Minibatch(dict(target.inputs), {}, len(target.lengths))
        return contiguous(forward(self._original, minibatch, {"output": keys}).outputs["output"])


def _posteriors(denominator: Denominator, outputs: Matrix, lengths: Array) -> _Posteriors:
    device, sequences = outputs.device, len(lengths)
    live = device.matrix((np.arange(outputs.rows // sequences)[:, None] < lengths).reshape(-1, 1))
    of_pdfs = device.empty(*outputs.shape)
    alphas = denominator.forward(outputs, live, sequences, room=of_pdfs)
    denominator.backward(alphas, live, of_pdfs)
    return _Posteriors(of_pdfs, alphas.log_prob)
