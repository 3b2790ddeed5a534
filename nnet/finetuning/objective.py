"""LF-MMI, with a penalty for leaving the original model's posteriors.

The penalty is the sequence-level "learning without forgetting" of Hadian and Gorin (arXiv 2110.07055). With the pdfs'
posteriors by the numerator, the denominator, and the denominator on the original's outputs, the derivative is

    (numerator - denominator) + penalty * (original - denominator)
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.devices import Matrix, contiguous
from nnet.errors import located
from nnet.formats.fst import read_fst
from nnet.formats.io.stream import Array
from nnet.indexes import Keys
from nnet.network import Network
from nnet.objectives.base import ObjectiveResult, Supervision
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph
from nnet.objectives.chain.denominator import Denominator
from nnet.training.data.minibatch import Rows
from nnet.words.alignment.graphs import normalised
from nnet.words.lexicon.language import Language
from nnet.words.matched_corpus import Transcribed

log = logging.getLogger("nnet")

_LEAK, _OUTPUT_L2 = 0.1, 5e-5  # as in Kaldi's recipes


class FinetuneTarget(NamedTuple):
    chain: ChainSupervision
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


class FinetuneObjective:
    """Its value is LF-MMI's alone, so that epochs are compared by how well they fit the transcripts."""

    def __init__(self, graph: DenominatorGraph, original: Network, penalty: float) -> None:
        options = ChainOptions(l2_regularize=_OUTPUT_L2, leaky_hmm_coefficient=_LEAK, lwf_den_scale=penalty)
        self._chain, self._denominator = ChainObjective(graph, options), Denominator(graph, _LEAK)
        self._original, self._penalty = original, penalty

    def frames(self, supervision: Mapping[str, Supervision[FinetuneTarget]]) -> dict[str, Keys]:
        return {"output": supervision["output"].keys}

    def __call__(
        self,
        outputs: Mapping[str, Matrix],
        supervision: Mapping[str, Supervision[FinetuneTarget]],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        keys, sequences, target = supervision["output"]
        if differentiate and self._penalty:
            target.chain.old_posteriors = self._original_posteriors(keys, target)
        return self._chain(outputs, {"output": Supervision(keys, sequences, target.chain)}, differentiate)

    def _original_posteriors(self, keys: Keys, target: FinetuneTarget) -> Array:
        device, sequences = self._original.device, target.chain.sequences
        given = {name: rows.keys for name, rows in target.inputs.items()}
        computation = self._original.computation(given, {"output": keys}, sequences)
        run = computation.forward(
            {name: device.matrix(np.asarray(rows.values)) for name, rows in target.inputs.items()}
        )
        output = contiguous(run.outputs["output"])
        live = device.matrix(target.chain.live_rows()[: output.rows])
        posteriors = device.empty(*output.shape)
        forward = self._denominator.forward(output, live, sequences, room=posteriors)
        self._denominator.backward(forward, live, posteriors)
        return posteriors.numpy()
