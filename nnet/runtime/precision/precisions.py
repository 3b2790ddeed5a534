"""The precision of each component's products. docs/precision.md is the manual."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from nnet.components import UpdatableComponent
from nnet.components.contract.protocols import Container, LinearMap
from nnet.devices.precision import rounding_to
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode

_UNCHANGED = nullcontext()


@dataclass(frozen=True)
class Precisions:
    """All components have the `usual` precision, but for the `sensitive` ones, which have a `finer` one."""

    usual: str = "float32"
    sensitive: frozenset[str] = frozenset()
    finer: str = "float32"

    def name_for(self, component: str) -> str:
        return self.finer if component in self.sensitive else self.usual

    def of(self, component: str) -> AbstractContextManager[None]:
        """Inside, products have this component's precision."""
        precision = self.name_for(component)
        return _UNCHANGED if precision == "float32" else rounding_to(precision)


FLOAT32 = Precisions()


def layers(graph: Graph) -> frozenset[str]:
    """The components that may multiply by weights."""
    kinds = LinearMap, UpdatableComponent, Container
    return frozenset(name for name, component in graph.components.items() if isinstance(component, kinds))


def input_layers(graph: Graph) -> frozenset[str]:
    """The components that the inputs reach before they have passed a trained one.

    Raw features may differ in size by orders of magnitude, and the model does not say how, so rounding them is unsafe.
    """
    trained, raw = graph.updatable(), set(graph.input_dims)
    found = set()
    for stage in graph.topology.stages(graph.output_dims):
        for name in stage.names:
            node = graph.nodes[name]
            if raw.isdisjoint(node.sources):
                continue
            if isinstance(node, ComponentNode):
                found.add(node.component)
                if node.component in trained:
                    continue
            raw.add(name)
    return layers(graph) & found


def available(graph: Graph, precision: str, training: bool = False) -> str:
    """The precision itself if the device has it. If not, with a warning, one that errs less."""
    device = graph.device
    if precision == "float32" or precision in device.precisions:
        return precision
    if precision == "bf16" and not training and "int16" in device.precisions:
        substitute, remark = "int16", "int16 takes its place, and is at least as exact"
    else:
        substitute, remark = "float32", "float32 takes its place"
    graph.warn_once(f"precision {precision}", f"{precision} would be no faster on this {device.name} device; {remark}")
    return substitute


def fixed_precisions(graph: Graph, precision: str) -> Precisions:
    """The choice that needs no calibration: in training, and for the precisions that err little."""
    if precision in ("float32", "int16"):
        return Precisions(precision)
    return Precisions(precision, input_layers(graph))
