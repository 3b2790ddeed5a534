"""Kaldi's chain (LF-MMI) examples: inputs as in ordinary egs, and for each output the graph of its numerator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nnet.errors import FormatError
from nnet.formats.egs import NnetIo, read_indexes, read_io, write_indexes, write_io
from nnet.formats.fst import Fst, read_embedded_fst, write_embedded_fst
from nnet.formats.fst.layouts import read_compact_list
from nnet.formats.fst.lists import FstList
from nnet.formats.io.stream import Reader, Writer
from nnet.limits import MAX_DIM


@dataclass(frozen=True, eq=False)
class StoredSupervision:
    """The sequences of pdfs that count as right. The graphs are acceptors without epsilons, labelled with pdf + 1.

    Constrained supervision has one acyclic graph, in which the sequences follow one another and states are in order
    of time. Unconstrained and end-to-end supervision (`e2e`) have a graph for each sequence, which may have cycles.
    """

    weight: float
    num_sequences: int
    frames_per_sequence: int
    label_dim: int  # the number of pdfs
    fsts: Sequence[Fst]
    e2e: bool = False
    alignment_pdfs: NDArray[np.int32] | None = None  # a random path, in unconstrained egs that are not merged


@dataclass(frozen=True, eq=False)
class ChainOutput:
    """Row `frame * num_sequences + sequence` of the output belongs to that frame of that sequence."""

    name: str
    indexes: NDArray[np.int32]  # [rows, 3]: n, t, x
    supervision: StoredSupervision
    deriv_weights: NDArray[np.float32] | None = None  # by row; None stands for all ones


@dataclass(frozen=True, eq=False)
class ChainExample:
    inputs: list[NnetIo]
    outputs: list[ChainOutput]


def read_chain_example(reader: Reader) -> ChainExample:
    reader.expect("<Nnet3ChainEg>")
    reader.expect("<NumInputs>")
    inputs = [read_io(reader) for _ in range(reader.read_count("inputs"))]
    reader.expect("<NumOutputs>")
    outputs = [_read_output(reader) for _ in range(reader.read_count("outputs"))]
    if not inputs or not outputs:
        raise reader.error(f"the example has {len(inputs)} inputs and {len(outputs)} outputs")
    reader.expect("</Nnet3ChainEg>")
    return ChainExample(inputs, outputs)


def _read_output(reader: Reader) -> ChainOutput:
    reader.expect("<NnetChainSup>")
    name = reader.token("a name")
    output = ChainOutput(name, read_indexes(reader), _read_supervision(reader), _read_deriv_weights(reader))
    if fault := _fault_in_output(output):
        raise reader.error(f"'{name}' {fault}")
    reader.expect("</NnetChainSup>")
    return output


def _read_supervision(reader: Reader) -> StoredSupervision:
    reader.expect("<Supervision>")
    reader.expect("<Weight>")
    weight = reader.read_float()
    reader.expect("<NumSequences>")
    num_sequences = reader.read_count("sequences", item_size=0)
    reader.expect("<FramesPerSeq>")
    frames_per_sequence = reader.read_int()
    reader.expect("<LabelDim>")
    label_dim = reader.read_int()
    e2e = reader.accept("<End2End>") and reader.read_bool()  # older egs lack the token
    if e2e:
        reader.expect("<Fsts>")
        fsts = _read_graphs(reader, num_sequences)
        reader.expect("</Fsts>")
    else:
        fsts = (_read_graph(reader),)
    alignment_pdfs = np.array(reader.read_ints(), np.int32) if reader.accept("<AlignmentPdfs>") else None
    reader.expect("</Supervision>")
    return StoredSupervision(weight, num_sequences, frames_per_sequence, label_dim, fsts, e2e, alignment_pdfs)


def _read_graphs(reader: Reader, count: int) -> Sequence[Fst]:
    at_once = read_compact_list(reader, count) if reader.binary and count else None
    return at_once or tuple(_read_graph(reader) for _ in range(count))


def _read_graph(reader: Reader) -> Fst:
    fst = read_embedded_fst(reader)
    if fst.start < 0 or not fst.num_arcs:
        raise reader.error("a graph of the supervision is empty")
    return fst


def _read_deriv_weights(reader: Reader) -> NDArray[np.float32] | None:
    if reader.accept("<DW2>"):
        weights = reader.read_vector()
    elif reader.accept("<DW>"):  # older egs
        weights = _read_bytes_as_fractions(reader) if reader.binary else reader.read_vector()
    else:
        return None
    with np.errstate(all="ignore"):
        return weights.astype(np.float32, copy=False) if len(weights) else None


def _read_bytes_as_fractions(reader: Reader) -> NDArray[np.float32]:
    if not reader.skip_prefix(b"\1"):  # the size of an element
        raise reader.unexpected("a list of bytes")
    count = int.from_bytes(reader.take(4, "derivative weights"), "little")
    return reader.array(np.uint8, count, "a list of derivative weights") * np.float32(1 / 255)


def _fault_in_output(output: ChainOutput) -> str | None:
    """What is wrong, as the rest of a sentence that starts with the output's name."""
    supervision, rows = output.supervision, len(output.indexes)
    sequences, frames = supervision.num_sequences, supervision.frames_per_sequence
    if sequences < 1 or frames < 1 or rows != sequences * frames:
        return f"has {rows} indexes, but {sequences} sequences of {frames} frames"
    if not _is_grid(output.indexes, sequences, frames):
        return "has indexes that are not evenly spaced frames, each with all sequences in order"
    if output.deriv_weights is not None:
        if len(output.deriv_weights) != rows:
            return f"has {rows} indexes, but {len(output.deriv_weights)} derivative weights"
        with np.errstate(invalid="ignore"):
            if not (output.deriv_weights.min() >= 0 and output.deriv_weights.max() < math.inf):
                return "has a derivative weight that is negative, NaN or infinite"
    return _fault_in_supervision(supervision)


def _is_grid(indexes: NDArray[np.int32], sequences: int, frames: int) -> bool:
    first = int(indexes[0, 1])
    step = int(indexes[sequences, 1]) - first if frames > 1 else 1
    return step > 0 and indexes.astype(np.int64).tobytes() == _grid(first, step, sequences, frames)


@lru_cache(maxsize=16)
def _grid(first: int, step: int, sequences: int, frames: int) -> bytes:
    grid = np.zeros((frames, sequences, 3), np.int64)
    grid[:, :, 0] = np.arange(sequences)
    grid[:, :, 1] = first + step * np.arange(frames)[:, None]
    return grid.tobytes()


def _fault_in_supervision(supervision: StoredSupervision) -> str | None:
    if not math.isfinite(supervision.weight):
        return f"has the weight {supervision.weight}"
    if not 0 < supervision.label_dim <= MAX_DIM:
        return f"has {supervision.label_dim} pdfs; the limit is {MAX_DIM}"
    if len(supervision.fsts) != (supervision.num_sequences if supervision.e2e else 1):
        return f"has {len(supervision.fsts)} graphs for {supervision.num_sequences} sequences"
    graphs = FstList.of(supervision.fsts)
    labels = graphs.ilabel
    if labels is not graphs.olabel and not np.array_equal(labels, graphs.olabel):
        return "has a graph whose input and output labels differ"
    for label in labels.min(initial=1), labels.max(initial=1):
        if not 1 <= label <= supervision.label_dim:
            return f"has a graph with the label {label}, which is out of the range 1 to {supervision.label_dim}"
    return None


def write_chain_example(writer: Writer, example: ChainExample, compress: bool = False) -> None:
    """`compress` applies to the dense inputs."""
    writer.token("<Nnet3ChainEg> <NumInputs>")
    writer.write_int(len(example.inputs))
    writer.newline()
    for io in example.inputs:
        write_io(writer, io, compress)
        writer.newline()
    writer.token("<NumOutputs>")
    writer.write_int(len(example.outputs))
    writer.newline()
    for output in example.outputs:
        _write_output(writer, output)
        writer.newline()
    writer.token("</Nnet3ChainEg>")


def _write_output(writer: Writer, output: ChainOutput) -> None:
    if fault := _fault_in_output(output):
        raise FormatError(f"'{output.name}' {fault}")
    writer.token(f"<NnetChainSup> {output.name}")
    write_indexes(writer, output.indexes)
    _write_supervision(writer, output.supervision)
    writer.token("<DW2>")
    writer.write_vector(np.asarray([] if output.deriv_weights is None else output.deriv_weights, np.float32))
    writer.token("</NnetChainSup>")


def _write_supervision(writer: Writer, supervision: StoredSupervision) -> None:
    writer.token("<Supervision> <Weight>")
    writer.write_float(supervision.weight)
    writer.token("<NumSequences>")
    writer.write_int(supervision.num_sequences)
    writer.token("<FramesPerSeq>")
    writer.write_int(supervision.frames_per_sequence)
    writer.token("<LabelDim>")
    writer.write_int(supervision.label_dim)
    writer.token("<End2End>")
    writer.write_bool(supervision.e2e)
    if supervision.e2e:
        writer.token("<Fsts>")
    for fst in supervision.fsts:
        write_embedded_fst(writer, fst, compact=True)
    if supervision.e2e:
        writer.token("</Fsts>")
    if supervision.alignment_pdfs is not None:
        writer.token("<AlignmentPdfs>")
        writer.write_ints(supervision.alignment_pdfs)
    writer.token("</Supervision>")
