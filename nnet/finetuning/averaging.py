"""What is done to the weights after training: averaging the repeats, calibrating the outputs, and interpolating.

On a few minutes of audio, much of what one training changes is chance, and the mean of several keeps only what they
agree on. A network that knows those minutes by heart is also too sure of itself on new audio, and so overrules the
language model. Scaling its outputs down mends that (temperature scaling; Guo et al., arXiv 1706.04599).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnet.components.contract.protocols import LinearMap
from nnet.graph.descriptor import Source
from nnet.graph.nodes import ComponentNode
from nnet.network import Network

_SCALES = 1.0, 0.9, 0.8, 0.7


def set_to_mean(network: Network, trained: Sequence[Network], original: Network, share: float = 1.0) -> None:
    """Put the weights at `share` of the way from the original to the mean. What none has changed stays exactly so."""
    before, afters = original.weights(), [each.weights() for each in trained]
    mixed = {
        name: {
            key: start + share / len(afters) * sum(after[name][key] - start for after in afters)
            for key, start in before[name].items()
        }
        for name in network.updatable()
    }
    network.set_weights(mixed)


def calibrate(network: Network, objective: Callable[[], float]) -> float:
    """Scale the network's outputs by whichever factor gives the highest `objective`, and return that factor."""
    if (name := _output_layer(network)) is None:
        return 1.0
    weights = network.weights()[name]

    def scale_by(factor: float) -> None:
        network.set_weights({name: {key: factor * array for key, array in weights.items()}})

    def objective_at(factor: float) -> float:
        scale_by(factor)
        return objective()

    scale_by(best := max(_SCALES, key=objective_at))
    return best


def _output_layer(network: Network) -> str | None:
    """The name of the linear map that makes `output` and nothing else, as in Kaldi's chain recipes, if there is one."""
    first, *others = network.topology.parts("output")
    node = network.nodes[first.node] if isinstance(first, Source) and not others else None
    if not isinstance(node, ComponentNode):
        return None
    uses = sum(isinstance(each, ComponentNode) and each.component == node.component for each in network.nodes.values())
    layer = network.components[node.component]
    return node.component if uses == 1 and isinstance(layer, LinearMap) and layer.is_plain else None
