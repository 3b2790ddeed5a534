"""Inference on one small plan, again and again: the executor runs once, and its commands are then replayed."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import numpy as np

from nnet.components import Component
from nnet.components.catalog import MODULES
from nnet.components.protocols import leaves
from nnet.devices import Device, Matrix
from nnet.devices.recording import CommandList, record
from nnet.runtime.executor import ForwardPass, PassOptions
from nnet.runtime.plan import Plan

_INFERENCE = PassOptions(training=False, rng=None, to_update={}, input_derivatives=(), store_stats=False, exact=False)


class Replay:
    """The commands refer to the components' own matrices, so they see weights that are changed in place.

    If any attribute of a component is set, they are recorded again. A user's component is never replayed, as its
    propagate may do more than give commands.
    """

    def __init__(self, device: Device, plan: Plan, sequences: int) -> None:
        self._device = device
        self._plan = plan
        self._sequences = sequences
        self._lock = threading.Lock()  # the matrices serve one caller at a time
        self._inputs = {name: device.empty(len(keys) * sequences, plan.dim(name)) for name, keys in plan.inputs.items()}
        self._outputs: dict[str, Matrix] = {}
        self._recording: CommandList | None = None

        outermost = [plan.topology.components[node.component] for node in plan.nodes.values() if node.component]
        components = {*outermost, *(leaf for component in outermost for leaf in leaves(component))}
        self._can_record = all(map(_is_built_in, components))
        self._attributes = [vars(component).values() for component in components]  # live views
        self._recorded_attributes: list[object] = []

    @contextmanager
    def run(self, inputs: Mapping[str, np.ndarray]) -> Iterator[Mapping[str, Matrix]]:
        """The outputs are valid inside the `with` block."""
        with self._lock:
            for name, matrix in self._inputs.items():
                matrix.set(inputs[name])
            if self._recording and self._recording.is_faithful and self._components_are_unchanged():
                self._recording.replay()
            elif self._can_record:
                self._recording = None
                with record(self._device) as recording:
                    self._execute()
                self._recording = recording
                self._recorded_attributes = list(chain(*self._attributes))
            else:
                self._execute()
            yield self._outputs

    def _execute(self) -> None:
        with self._device.sole_writer():
            forward = ForwardPass(self._plan, self._sequences, self._device, self._inputs, _INFERENCE, profile=None)
        self._outputs = forward.outputs

    def _components_are_unchanged(self) -> bool:
        now, then = list(chain(*self._attributes)), self._recorded_attributes
        return len(now) == len(then) and all(map(operator.is_, now, then))


def _is_built_in(component: Component) -> bool:
    return type(component).__module__ in MODULES.values()
