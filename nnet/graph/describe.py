"""A network in words, as Kaldi's info programs print it, and as a drawing."""

from __future__ import annotations

from collections.abc import Iterator

from nnet.graph.descriptor import Source
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, OutputNode


def info(network: Graph) -> str:
    lines = (
        [f"{side}-context: {n}" for side, n in zip(("left", "right"), network.context())] if network.is_simple else []
    )
    lines += [f"num-parameters: {network.num_parameters}", f"modulus: {network.modulus()}"]
    for name, node in network.nodes.items():
        if isinstance(node, ComponentNode):
            lines.append(f"{node.line()} input-dim={node.input.dim(network.dim)} output-dim={network.dim(name)}")
        else:
            lines.append(node.line(f" dim={network.dim(name)}") if isinstance(node, OutputNode) else node.line())
    lines += [f"component name={name} type={component.info()}" for name, component in network.components.items()]
    return "".join(f"{line}\n" for line in lines)


def acoustic_info(network: Graph) -> str:
    network.context()  # this refuses a network without `input` and `output`
    dims, priors = network.input_dims, network.priors
    lines = [f"input-dim: {dims['input']}", f"ivector-dim: {dims.get('ivector', -1)}"]
    lines += [f"num-pdfs: {network.dim('output')}", f"prior-dimension: {len(priors)}"]
    lines += [f"prior-{what}: {getattr(priors, what)():g}" for what in ("sum", "min", "max") if len(priors)]
    return "\n".join([*lines, "# Nnet info follows.", info(network)])


def dot(network: Graph) -> str:
    """The graph, in Graphviz's language. An edge is labelled with its expressions, unless it is a plain copy."""
    return "\n".join(["digraph nnet {", *(f"  {line};" for line in _dot_statements(network)), "}\n"])


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'


def _dot_statements(network: Graph) -> Iterator[str]:
    for name, node in network.nodes.items():
        kind = [network.components[node.component].type] if isinstance(node, ComponentNode) else []
        shape = "oval" if isinstance(node, InputNode | OutputNode) else "box"
        yield f"{_quoted(name)} [shape={shape}, label={_quoted(name, *kind, f'dim {network.dim(name)}')}]"
        for source in node.sources:
            if isinstance(node, DimRangeNode):
                labels = [f"columns {node.offset} to {node.offset + node.dim - 1}"]
            else:
                parts = network.topology.parts(name)
                labels = [str(p) for p in parts if any(isinstance(s, Source) and s.node == source for s in p.walk())]
            yield f"{_quoted(source)} -> {_quoted(name)}" + f" [label={_quoted(*labels)}]" * (labels != [source])
