"""A network inside PyTorch. This needs the `torch` extra."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import batch_norms
from nnet.components.fields import STATISTICS
from nnet.devices import Matrix
from nnet.errors import ConfigError, DeviceError, import_extra
from nnet.network import Network
from nnet.runtime.execution.gradients import forward, frozen_statistics
from nnet.runtime.execution.parts import STATISTICS_KEPT, computed_components

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["Module"]


class _Statistics(torch.nn.modules.batchnorm._BatchNorm):
    """A batch-norm's statistics as buffers, where `AveragedModel`, `update_bn` and `DistributedDataParallel` find them.

    The buffers are copies, as a component keeps its count on the host, and caches what it derives from its means.
    They stay out of `state_dict`, which has the statistics as the extra state of the `Module`.
    """

    def __init__(self, name: str, component: Component, is_fixed: bool) -> None:
        super().__init__(component.output_dim, momentum=1 - STATISTICS_KEPT, affine=False, track_running_stats=False)
        self.name, self.component = name, component
        self._is_fixed = is_fixed  # if so, training does not renew its statistics, so they must not be cleared
        self._fields = [entry for entry in component.fields if entry.role in STATISTICS]
        self._agreed: dict[str, torch.Tensor] = {}  # by field: what both sides held when they were last in step
        self.synchronize()

    def synchronize(self) -> None:
        """The component takes any buffer that PyTorch has changed. Then the buffers take the component's values."""
        for entry in self._fields:
            buffer = getattr(self, entry.name, None)
            if buffer is not None and not torch.equal(buffer.cpu(), self._agreed[entry.name]):
                entry.put(self.component, buffer.numpy(force=True) if buffer.ndim else buffer.item())
            value = getattr(self.component, entry.name)
            agreed = self._agreed[entry.name] = torch.tensor(
                value.numpy() if isinstance(value, Matrix) else float(value), dtype=torch.float64
            )
            if buffer is not None and buffer.shape == agreed.shape:
                buffer.copy_(agreed)
            else:
                self.register_buffer(entry.name, agreed.clone(), persistent=False)

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """PyTorch lists buffers through this, so they are current even after `nnet.train` changed the network."""
        self.synchronize()
        yield from super().named_modules(*arguments, **keywords)

    def reset_running_stats(self) -> None:
        if "component" in vars(self) and not self._is_fixed:  # the parent's constructor calls it too
            self.component.zero_stats()
            self.synchronize()

    @property
    def kept(self) -> float | None:
        """The weight that the statistics keep after a batch in training, or None if this batch-norm is in eval mode."""
        return 1 - (self.momentum or 0) if self.training else None


class Module(torch.nn.Module):
    """`module(x, ivector=None)` is `network.forward`, on tensors, as a part of PyTorch's graph.

    The parameters have the network's own memory, so after training `network.write` saves them. One is named as
    `tdnn1/affine/linear_params`, and is frozen if its component's learning-rate factor is 0, or if neither `node`
    nor the network's `output` needs it, as for the branch of `output-xent`.
    """

    def __init__(
        self, network: Network, *, node: str = "output", frame_subsampling_factor: int = 1, embedding: bool = False
    ) -> None:
        super().__init__()
        self._network = network
        self.frame_subsampling_factor = frame_subsampling_factor
        self.embedding = embedding
        self.node = node
        self._nodes, self._all_components = dict(network.nodes), dict(network.components)  # to notice an edit
        graph = network.runner(node).graph
        self._computed = set(computed_components(graph, ["output"]))
        # A loss may use the layers between `node` and `output` by itself, as a margin softmax does the last weights.
        wanted = self._computed.union(computed_components(network, network.nodes.keys() & {"output"}))
        self._components = network.updatable()
        self._places: dict[str, tuple[str, str]] = {}  # the component and field of each parameter
        for name, component in self._components.items():
            for field in component.parameters():
                key = f"{name}.{field}".replace(".", "/")  # PyTorch keeps dots for its own modules
                self._places[key] = name, field
                is_trained = component.learning_rate_factor > 0 and name in wanted
                self.register_parameter(key, torch.nn.Parameter(self._shared(key), is_trained))
        renewed = self._computed - frozen_statistics(graph)
        norms = batch_norms(network.components)
        self.statistics = torch.nn.ModuleList(
            _Statistics(name, norm, is_fixed=name not in renewed) for name, norm in norms.items()
        )

    @property
    def network(self) -> Network:
        """The network, with any statistics that PyTorch has put in the buffers, as `AveragedModel` does."""
        self._synchronize()
        return self._network

    def _synchronize(self) -> None:
        for statistics in self._statistics():
            statistics.synchronize()

    def _statistics(self) -> list[_Statistics]:
        found = [each for each in self.statistics if isinstance(each, _Statistics)]
        if len(found) < len(self.statistics):
            raise ConfigError("a Module's batch-norms cannot be replaced, as SyncBatchNorm would do")
        return found

    def _shared(self, key: str) -> torch.Tensor:
        name, field = self._places[key]
        try:
            return torch.from_dlpack(self._components[name].parameters()[field])
        except BufferError:
            raise DeviceError(f"PyTorch cannot share the memory of {self._network.device.name}") from None

    def forward(self, x: torch.Tensor, ivector: torch.Tensor | None = None) -> torch.Tensor:
        if self._nodes != self._network.nodes or self._all_components != self._network.components:
            raise ConfigError("the network has changed since this Module was made: an edited network needs a new one")
        places = {key: place for key, place in self._places.items() if place[0] in self._computed}
        parameters = [getattr(self, key) for key in places]
        for key, parameter in zip(places, parameters):
            if parameter.data_ptr() != self._shared(key).data_ptr():
                raise ConfigError(
                    f"'{key}' no longer shares the network's memory: a Module cannot be moved or cast, "
                    "nor given other parameters"
                )
        # DistributedDataParallel waits for every parameter. The others get None, as zeros would let weight decay act.
        others = [getattr(self, key) for key in self._places if key not in places]
        y = _Function.apply(self, torch.is_grad_enabled(), list(places.values()), x, ivector, *parameters, *others)
        if self.training:
            self._synchronize()
        return y

    def extra_repr(self) -> str:
        return repr(self._network)

    def get_extra_state(self) -> torch.Tensor:
        """Batch-norm's statistics, for `state_dict`. They are one tensor of bytes, as callers expect only tensors."""
        saved = {name: norm.to_bytes() for name, norm in batch_norms(self.network.components).items()}
        return torch.frombuffer(bytearray(msgpack.packb(saved)), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        norms = batch_norms(self.network.components)
        for name, data in msgpack.unpackb(state.cpu().numpy().tobytes()).items():
            if name not in norms:
                raise ConfigError(f"the state has statistics for '{name}', but the network has no such component")
            component: Component = norms[name]
            saved = Component.from_bytes(data, component.device)
            component.scale(0.0)
            component.add(1.0, saved)
        self._synchronize()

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
            {each.name: each.kept for each in module._statistics()},
        )
        context.places, context.num_others = places, len(parameters) - len(places)
        context.save_for_backward(x, ivector, *parameters[: len(places)])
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
        return None, None, None, *gradients, *[None] * context.num_others
