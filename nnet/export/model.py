"""A whole network as an ONNX model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nnet import limits
from nnet.errors import ConfigError, located
from nnet.export.builder import IR_VERSION, OPSET, Builder
from nnet.export.components import Components
from nnet.export.grids import Grids, gives_embedding
from nnet.export.scan import Scan
from nnet.export.timeline import Timeline
from nnet.formats.files import open_output
from nnet.graph.collapse import collapsed
from nnet.network import Network


def export_onnx(
    network: Network,
    path: str | Path,
    *,
    frame_subsampling_factor: int = 1,
    node: str = "output",
    embedding: bool | None = None,
) -> None:
    """Write a graph that gives what `compute` does with the utterance as one chunk, or what `embed` does.

    By default, a node that depends only on statistics of the whole utterance is an `embedding`.
    """
    if not 0 < frame_subsampling_factor <= limits.MAX_MODULUS:
        raise ConfigError(f"frame-subsampling-factor must be from 1 to {limits.MAX_MODULUS}")
    graph, network = Builder(), collapsed(network.with_output(node))
    embedding = gives_embedding(network.topology) if embedding is None else embedding
    grids = Grids(network, frame_subsampling_factor, embedding)
    _write_nodes(graph, network, grids, _inputs(graph, network, grids, frame_subsampling_factor, embedding))
    left, right = network.context()
    facts = {"left_context": left, "right_context": right, "frame_subsampling_factor": frame_subsampling_factor}
    model = _model(graph, network, embedding, facts | {"node": node, "embedding": str(embedding).lower()})
    with open_output(path) as file:
        file.write(model.SerializeToString())


def _inputs(graph: Builder, network: Network, grids: Grids, subsampling: int, embedding: bool) -> Timeline:
    """The first and last frame are repeated: for the context, or up to the fewest frames that give an embedding."""
    final = graph("Sub", graph("Gather", graph("Shape", "input"), 1), 1)
    last = graph("Max", final, grids.least) if embedding else graph("Sub", final, graph("Mod", final, subsampling))
    timeline = Timeline(graph, network.topology, grids.of, last, grids.least)
    if grid := grids.of.get("input"):
        times = timeline.times(grid).vector
        times = graph("Sub", times, graph("Div", graph("Sub", last, final), 2)) if embedding else times
        frames = graph("Transpose", "input", perm=[1, 0, 2])
        timeline.held["input"] = graph("Gather", frames, graph("Min", graph("Max", times, 0), final), axis=0), grid
    if grid := grids.of.get("ivector"):
        timeline.held["ivector"] = graph("Unsqueeze", "ivector", [0]), grid
    return timeline


def _write_nodes(graph: Builder, network: Network, grids: Grids, timeline: Timeline) -> None:
    topology, components = network.topology, Components(graph, network, timeline)
    for names, recurrent in grids.stages:
        name = graph.label = names[0]
        with located(f"node '{name}' cannot be exported"):
            if recurrent:
                read = {source for reader in grids.of if reader not in names for source in topology.reads[reader]}
                timeline.held |= Scan(graph, topology, timeline, components, names).write(
                    [n for n in names if n in read]
                )
            elif name == "output":
                frames = timeline.read(name, timeline.times(grids.of[name]))[0]
                graph.several("Transpose", [frames], ["output"], perm=[1, 0, 2])
            else:
                timeline.held[name] = components.node(name, grids.of[name]), grids.of[name]


def _model(graph: Builder, network: Network, embedding: bool, facts: dict[str, Any]) -> Any:
    helper, dims = graph.onnx.helper, network.input_dims
    inputs = [graph.typed("input", ["batch", "time", dims["input"]])]
    inputs += [graph.typed("ivector", ["batch", dims["ivector"]])] if "ivector" in dims else []
    frames = 1 if embedding else "time" if facts["frame_subsampling_factor"] == 1 else "subsampled_time"
    nodes, used = _needed(graph.nodes, {"output"})
    constants = [constant for name, constant in graph.constants.items() if name in used]
    if sum(len(constant.raw_data) for constant in constants) > 2_000_000_000:
        raise ConfigError("the parameters are past the 2 GB that one ONNX file can hold")
    outputs = [graph.typed("output", ["batch", frames, network.dim("output")])]
    whole = helper.make_graph(nodes, "nnet", inputs, outputs, constants)
    model = helper.make_model(
        whole, producer_name="nnet", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
    graph.onnx.checker.check_model(model, full_check=True)
    return model


def _needed(nodes: list[Any], used: set[str]) -> tuple[list[Any], set[str]]:
    """The nodes that the `used` tensors depend on, and all the tensors that those use."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            kept.append(node)
            used.update(node.input, (name for each in node.attribute for inner in each.g.node for name in inner.input))
    return kept[::-1], used
