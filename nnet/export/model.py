"""A whole network as an ONNX model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from nnet.errors import ConfigError, located
from nnet.export.builder import BOOL, INT64, IR_VERSION, OPSET, Builder, Proto
from nnet.export.components import ComponentWriter
from nnet.export.grids import Grids, gives_embedding
from nnet.export.options import ExportOptions
from nnet.export.scan import Scan
from nnet.export.streaming import StreamTimeline
from nnet.export.timeline import Timeline
from nnet.export.weights import WeightTypes, integer_types
from nnet.formats.io.files import FileOrName, open_output
from nnet.formats.io.jobs import job
from nnet.graph.edits.collapse import collapsed
from nnet.network import Network

if TYPE_CHECKING:
    from nnet.keywords import ExportKeywords

_MOST_BYTES = 2_000_000_000  # that one protobuf message can hold


@job()
def export_onnx(network: Network, path: FileOrName, **keywords: Unpack[ExportKeywords]) -> None:
    """Write a graph that gives what `compute` does with the utterance as one chunk, or what `embed` does.

    By default, a node that depends only on statistics of the whole utterance is an `embedding`. With `streaming`,
    the graph takes the utterance a chunk at a time, and its state is an input and an output. With
    `precision="int8"`, the weights are stored as integers, in about a third of the space.
    """
    options = ExportOptions.from_keywords(keywords)
    subsampling, node, embedding = options.frame_subsampling_factor, options.node, options.embedding
    graph, network = Builder(), collapsed(network.with_output(node))
    if embedding is None:
        embedding = gives_embedding(network.topology)
    if options.streaming and embedding:
        raise ConfigError(f"'{node}' is an embedding of the whole utterance, so it cannot be streamed")
    grids = Grids(network, subsampling, embedding)
    left, right = network.context()
    facts = {
        "left_context": left,
        "right_context": right,
        "frame_subsampling_factor": subsampling,
        "node": node,
        "embedding": "true" if embedding else "false",
        "precision": options.precision,
    }
    types = integer_types(network) if options.precision == "int8" else {}
    if options.streaming:
        model = _stream_model(graph, network, grids, types, subsampling, facts)
    else:
        model = _utterance_model(graph, network, grids, types, subsampling, embedding, facts)
    with open_output(path) as file:
        file.write(model.SerializeToString())


def _utterance_model(
    graph: Builder,
    network: Network,
    grids: Grids,
    types: WeightTypes,
    subsampling: int,
    embedding: bool,
    facts: dict[str, object],
) -> Proto:
    """The first and last frame are repeated: for the context, or up to the fewest frames that give an embedding."""
    final = graph("Sub", graph("Gather", graph("Shape", "input"), 1), 1)
    last = graph("Max", final, grids.least) if embedding else graph("Sub", final, graph("Mod", final, subsampling))
    timeline = Timeline(graph, network.topology, grids.of, last, grids.least)
    if "input" in grids.of:
        times = timeline.times(grids.of["input"]).vector
        if embedding:  # as much padding before as after
            times = graph("Sub", times, graph("Div", graph("Sub", last, final), 2))
        frames = graph("Transpose", "input", perm=[1, 0, 2])
        timeline.hold("input", graph("Gather", frames, graph.clipped(times, 0, final), axis=0), grids.of["input"])
    graph.several("Transpose", [_write_nodes(graph, network, grids, types, timeline)], ["output"], perm=[1, 0, 2])

    length: int | str = "time" if subsampling == 1 else "subsampled_time"
    output = graph.typed("output", ["batch", 1 if embedding else length, network.dim("output")])
    return _model(graph, _features(graph, network, "time"), [output], facts)


def _stream_model(
    graph: Builder, network: Network, grids: Grids, types: WeightTypes, subsampling: int, facts: dict[str, object]
) -> Proto:
    timeline = StreamTimeline(graph, network.topology, grids, subsampling)
    frames = timeline.output(_write_nodes(graph, network, grids, types, timeline))
    graph.several("Transpose", [frames], ["output"], perm=[1, 0, 2])
    timeline.write_next_state()

    state_shape: list[int | str | None] = ["batch", timeline.state_dim]
    inputs = [
        *_features(graph, network, "frames"),
        graph.typed("final", [], BOOL),
        graph.typed("state", state_shape),
        graph.typed("time", [], INT64),
    ]
    outputs = [
        graph.typed("output", ["batch", "output_frames", network.dim("output")]),
        graph.typed("next_state", state_shape),
        graph.typed("next_time", [], INT64),
    ]
    schedule = timeline.schedule
    stream_facts = {"chunk_multiple": schedule.period, "delay": schedule.delay, "state_dim": timeline.state_dim}
    return _model(graph, inputs, outputs, facts | stream_facts)


def _features(graph: Builder, network: Network, length: str) -> list[Proto]:
    dims = network.input_dims
    inputs = [graph.typed("input", ["batch", length, dims["input"]])]
    if "ivector" in dims:
        inputs.append(graph.typed("ivector", ["batch", dims["ivector"]]))
    return inputs


def _write_nodes(graph: Builder, network: Network, grids: Grids, types: WeightTypes, timeline: Timeline) -> str:
    """Write every node after the input. Returns the output, as [frames, batch, dim]."""
    topology = network.topology
    writer = ComponentWriter(graph, topology, timeline, types)
    if "ivector" in grids.of:
        timeline.hold("ivector", graph("Unsqueeze", "ivector", [0]), grids.of["ivector"])
    for stage in grids.stages[:-1]:  # the last is the output
        name = graph.label = stage.names[0]
        with located(f"node '{name}' cannot be exported"):
            if stage.recurrent:
                readers = [reader for reader in grids.of if reader not in stage.names]
                read = {source for reader in readers for source in topology.reads[reader]}
                Scan(graph, topology, timeline, writer, stage.names).write([n for n in stage.names if n in read])
            else:
                timeline.hold(name, writer.node(name, timeline.grids[name]), timeline.grids[name])
    graph.label = "output"
    with located("node 'output' cannot be exported"):
        return timeline.read("output", timeline.times(timeline.grids["output"]))[0]


def _model(graph: Builder, inputs: list[Proto], outputs: list[Proto], facts: dict[str, object]) -> Proto:
    helper = graph.onnx.helper
    nodes, used = _needed(graph.nodes, {output.name for output in outputs})
    constants = [constant for name, constant in graph.constants.items() if name in used]
    if sum(len(constant.raw_data) for constant in constants) > _MOST_BYTES:
        raise ConfigError("the parameters are past the 2 GB that one ONNX file can hold")
    model = helper.make_model(
        helper.make_graph(nodes, "nnet", inputs, outputs, constants),
        producer_name="nnet",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
    graph.onnx.checker.check_model(model, full_check=True)
    return model


def _needed(nodes: list[Proto], used: set[str]) -> tuple[list[Proto], set[str]]:
    """The nodes that the `used` tensors depend on, and all the tensors that those use."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            kept.append(node)
            used.update(node.input)
            for attribute in node.attribute:  # the body of a Scan reads tensors from outside too
                used.update(name for inner in attribute.g.node for name in inner.input)
    return kept[::-1], used
