"""A network as a picture in Graphviz's language, with one box for each layer.

A layer is the nodes whose names agree up to the first dot: xconfig calls those of `tdnn1` `tdnn1.affine`,
`tdnn1.relu` and so on. An SVG shows a layer's config lines when the pointer rests on its box.
"""

from __future__ import annotations

import html
import textwrap
from collections import defaultdict

from nnet.components.contract.across_time import ReadsOffsets
from nnet.graph.descriptor import Forward, Offset, Part, Source
from nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node, OutputNode
from nnet.graph.topology import Topology

_WIDTH = 90  # characters in a line of a box or label
_STYLE = (
    "graph [ranksep=0.02, nodesep=0.3]",
    'node [shape=box, style=filled, fillcolor=white, fontname=Helvetica, fontsize=11, height=0, margin="0.1,0.02"]',
    "edge [fontname=Helvetica, fontsize=9, fontcolor=gray30, arrowsize=0.5]",
)


def dot(topology: Topology) -> str:
    layers: dict[str, list[Node]] = defaultdict(list)
    for name, node in topology.nodes.items():
        layers[_layer_of(name)].append(node)
    statements = [*_STYLE, *(_box(layer, nodes, topology) for layer, nodes in layers.items())]
    for (source, reader), expressions in _edges(topology).items():
        statements.append(f"{_quoted(source)} -> {_quoted(reader)} [label={_quoted(*_label(expressions))}]")
    return "".join(["digraph nnet {\n", *(f"  {statement};\n" for statement in statements), "}\n"])


def _layer_of(node: str) -> str:
    return node.partition(".")[0]


def _box(layer: str, nodes: list[Node], topology: Topology) -> str:
    """A layer's box, with its name, components and dimension: `tdnn1  Affine, RectifiedLinear, BatchNorm  768`."""
    steps = ", ".join(_step(node, topology) for node in nodes if isinstance(node, ComponentNode))
    lines = "<br/>".join(html.escape(line) for line in textwrap.wrap(steps, _WIDTH))
    dim = topology.dim(_result(layer, nodes, topology))
    label = f"<b>{html.escape(layer)}</b>   {lines}   <b>{dim}</b>"
    is_an_end = any(isinstance(node, InputNode | OutputNode) for node in nodes)
    colour = "lightblue" if is_an_end else "white"
    return f"{_quoted(layer)} [label=<{label}>, fillcolor={colour}, tooltip={_quoted(*(n.line() for n in nodes))}]"


def _step(node: ComponentNode, topology: Topology) -> str:
    """The component's type, and the frames that it reads if they are not just the present one."""
    component = topology.components[node.component]
    kind = component.type.removesuffix("Component").removeprefix("NaturalGradient")
    offsets = list(component.time_offsets) if isinstance(component, ReadsOffsets) else [0]
    return kind if offsets == [0] else f"{kind}({','.join(map(str, offsets))})"


def _result(layer: str, nodes: list[Node], topology: Topology) -> str:
    """The node that stands for the layer: its last one that is an output, or that another layer reads."""
    read = {source for name, node in topology.nodes.items() if _layer_of(name) != layer for source in node.sources}
    used = [node for node in nodes if node.name in read or isinstance(node, OutputNode)]
    return (used or nodes)[-1].name


def _edges(topology: Topology) -> dict[tuple[str, str], list[str]]:
    """For each layer that reads another, the expressions by which it does. A recurrence is an edge to itself."""
    position = {name: number for number, name in enumerate(topology.nodes)}
    edges: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, node in topology.nodes.items():
        if isinstance(node, DimRangeNode) and _layer_of(node.source) != _layer_of(name):
            edges[_layer_of(node.source), _layer_of(name)].append(f"columns {node.offset}-{node.offset + node.dim - 1}")
        for part in topology.parts(name):
            for source, expression in _reads(part):
                loops_back = position[source] >= position[name] and expression != "t"
                if loops_back or _layer_of(source) != _layer_of(name):
                    edges[_layer_of(source), _layer_of(name)].append(expression)
    return edges


def _reads(part: Part) -> list[tuple[str, str]]:
    """Each node that a part reads, and a short form of how: `t`, `t-1` or else Kaldi's expression."""
    if isinstance(part, Source):
        return [(part.node, _frame(part, 0))]
    if isinstance(part, Offset) and isinstance(part.child, Source) and not part.x:
        return [(part.child.node, _frame(part.child, part.t))]
    if isinstance(part, Forward):
        return [(each.node, str(part)) for each in part.walk() if isinstance(each, Source)]
    return [read for child in part.children for read in _reads(child)]


def _frame(source: Source, offset: int) -> str:
    frame = f"t{offset:+}" if offset else "t"
    return frame if source.scale == 1 else f"{frame} scaled by {source.scale:g}"


def _label(expressions: list[str]) -> list[str]:
    """The lines of an edge's label. An edge that only reads frame t has none."""
    distinct = list(dict.fromkeys(expressions))
    return [] if distinct == ["t"] else [f" {line}" for line in textwrap.wrap(", ".join(distinct), _WIDTH)]


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'
