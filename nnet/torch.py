"""A network inside PyTorch. This needs the `torch` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from nnet.components import Component, RunningStatistics
from nnet.components.contract.protocols import leaves
from nnet.errors import ConfigError, DeviceError, import_extra
from nnet.network import Network
from nnet.runtime.execution.gradients import forward
from nnet.runtime.execution.parts import computed_components

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["Module"]


class Module(torch.nn.Module):
    """`module(x, ivector=None)` is `network.forward`, on tensors, as a part of PyTorch's graph.

    The parameters have the network's own memory, so after training `network.write` saves them. One is named as
    `tdnn1/affine/linear_params`, and is frozen if its component's learning-rate factor is 0.
    """

    def __init__(
        self, network: Network, *, node: str = "output", frame_subsampling_factor: int = 1, embedding: bool = False
    ) -> None:
        super().__init__()
        self.network = network
        self.frame_subsampling_factor = frame_subsampling_factor
        self.embedding = embedding
        self.node = node
        self._nodes, self._all_components = dict(network.nodes), dict(network.components)  # to notice an edit
        self._computed = set(computed_components(network.runner(node).graph, ["output"]))
        self._components = network.updatable()
        self._places: dict[str, tuple[str, str]] = {}  # the component and field of each parameter
        for name, component in self._components.items():
            for field in component.parameters():
                key = f"{name}.{field}".replace(".", "/")  # PyTorch keeps dots for its own modules
                self._places[key] = name, field
                is_trained = component.learning_rate_factor > 0
                self.register_parameter(key, torch.nn.Parameter(self._shared(key), is_trained))

    def _shared(self, key: str) -> torch.Tensor:
        name, field = self._places[key]
        try:
            return torch.from_dlpack(self._components[name].parameters()[field])
        except BufferError:
            raise DeviceError(f"PyTorch cannot share the memory of {self.network.device.name}") from None

    def forward(self, x: torch.Tensor, ivector: torch.Tensor | None = None) -> torch.Tensor:
        if self._nodes != self.network.nodes or self._all_components != self.network.components:
            raise ConfigError("the network has changed since this Module was made: an edited network needs a new one")
        # Other branches stay out of PyTorch's graph. With gradients of zero, weight decay would shrink them.
        places = {key: place for key, place in self._places.items() if place[0] in self._computed}
        parameters = [getattr(self, key) for key in places]
        for key, parameter in zip(places, parameters):
            if parameter.data_ptr() != self._shared(key).data_ptr():
                raise ConfigError(
                    f"'{key}' no longer shares the network's memory: a Module cannot be moved or cast, "
                    "nor given other parameters"
                )
        return _Function.apply(self, torch.is_grad_enabled(), list(places.values()), x, ivector, *parameters)

    def extra_repr(self) -> str:
        return repr(self.network)

    def _norms(self) -> dict[str, Component]:
        """One inside a container has its number after the container's name."""
        return {
            name if leaf is component else f"{name} {number}": leaf
            for name, component in self.network.components.items()
            for number, leaf in enumerate(leaves(component), 1)
            if isinstance(leaf, RunningStatistics)
        }

    def get_extra_state(self) -> torch.Tensor:
        """Batch-norm's statistics, for `state_dict`. They are one tensor of bytes, as callers expect only tensors."""
        saved = {name: norm.to_bytes() for name, norm in self._norms().items()}
        return torch.frombuffer(bytearray(msgpack.packb(saved)), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        norms = self._norms()
        for name, data in msgpack.unpackb(state.cpu().numpy().tobytes()).items():
            if name not in norms:
                raise ConfigError(f"the state has statistics for '{name}', but the network has no such component")
            component = norms[name]
            saved = Component.from_bytes(data, component.device)
            component.scale(0.0)
            component.add(1.0, saved)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy shares the memory of its own copy of the network."""
        super().__setstate__(state)
        for key in self._places:
            self.get_parameter(key).data = self._shared(key)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Tensors travel through the host. On a GPU, that also waits for whatever PyTorch is doing to the parameters."""
    exact = tensor if tensor.dtype == torch.float64 else tensor.float()
    return exact.numpy(force=True)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        module: Module,
        differentiate: bool,
        places: list[tuple[str, str]],
        x: torch.Tensor,
        ivector: torch.Tensor | None,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        if parameters and parameters[0].is_cuda:
            torch.cuda.synchronize(parameters[0].device)
        seed = int(torch.randint(1 << 62, ())) if module.training else None  # so torch.manual_seed fixes the dropout
        y, context.backward_function = forward(
            module.network.runner(module.node),
            _to_numpy(x),
            None if ivector is None else _to_numpy(ivector),
            module.training,
            module.frame_subsampling_factor,
            module.embedding,
            seed,
            differentiate,
        )
        context.places = places
        context.save_for_backward(x, ivector, *parameters)
        return torch.from_numpy(y).to(x.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = context.saved_tensors  # PyTorch refuses here if one has changed since the forward pass
        weights, inputs = context.backward_function(_to_numpy(dy))
        arrays = [inputs["input"], inputs.get("ivector"), *(weights[name][field] for name, field in context.places)]
        gradients = [
            None if array is None else torch.from_numpy(array).to(like) for array, like in zip(arrays, tensors)
        ]
        return None, None, None, *gradients
