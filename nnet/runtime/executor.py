"""The forward pass over a plan. It leaves a tape of whatever the backward pass will need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnet.components import Call, Component, Property
from nnet.components.protocols import LinearMap
from nnet.devices import Device, Matrix, Spliced, contiguous
from nnet.errors import ConfigError
from nnet.graph.topology import Stage
from nnet.runtime.links import Block
from nnet.runtime.plan import NodePlan, Plan, Step
from nnet.runtime.profile import Profile

_SPLICE_WIDTH = 64  # narrower parts of an Append are copied together, as their products would be too shallow


class RunOptions(NamedTuple):
    training: bool
    rng: np.random.Generator | None
    to_update: Mapping[str, Component]  # by component: where the backward pass is to add its gradient
    input_derivatives: Collection[str]  # the input nodes whose derivatives the backward pass is to give
    store_stats: bool
    exact: bool  # see `Call`


class Role:
    """What a node does in one run. Flags are read once, as a recurrence asks for them at every step."""

    def __init__(self, node: NodePlan, component: Component, stage: Stage) -> None:
        self.node, self.component, self.flags = node, component, component.properties
        self.has = frozenset(self.flags)
        linear = Property.SIMPLE in self.has and isinstance(component, LinearMap) and component.is_plain
        blocks = node.whole.blocks
        self.outer = [linear and stage.recurrent and not _reads_any(block, stage.names) for block in blocks]
        self.lifted = any(self.outer)  # the products that do not depend on the recurrence are done all at once
        self.spliced = self.lifted or (linear and len(blocks) > 1 and min(b.width for b in blocks) >= _SPLICE_WIDTH)
        self.wants_derivative = False
        self.to_update: Any = None
        self.consolidated = False  # one call updates the component for all its steps

    def inner(self, step: Step) -> list[Block]:
        return [block for block, outer in zip(step.blocks, self.outer) if not outer] if self.lifted else step.blocks

    def lifted_blocks(self) -> list[Block]:
        return [block for block, outer in zip(self.node.whole.blocks, self.outer) if outer]


def _reads_any(block: Block, names: list[str]) -> bool:
    return any(link.source in names for link in block.links)


class Record(NamedTuple):
    """A step on the tape. x and y are None unless backprop needs them."""

    step: Step
    x: Any
    y: Any
    call: Call


class Run:
    """One forward pass: `outputs` has a matrix for each output node, which must not be changed before `backward`."""

    def __init__(
        self,
        plan: Plan,
        sequences: int,
        device: Device,
        inputs: Mapping[str, Matrix],
        options: RunOptions,
        profile: Profile | None,
    ) -> None:
        self.plan, self.n, self.device, self._options, self._profile = plan, sequences, device, options, profile
        self.input_derivatives, self._store_stats = options.input_derivatives, options.store_stats
        for name in self.plan.inputs:
            if inputs[name].shape != self.shape(name):
                raise ConfigError(f"'{name}' must have shape {self.shape(name)}, not {inputs[name].shape}")
        self.roles = {
            name: Role(node, plan.topology.components[node.component], stage)
            for stage in self.plan.stages
            for name in stage.names
            if (node := self.plan.nodes[name]).component
        }
        self.derived = set(self.input_derivatives)  # the nodes whose derivatives are wanted
        if options.to_update or options.input_derivatives:
            self._assign_derivatives(options.to_update)
        self.tape: list[tuple[Stage, list[Record], dict[str, Record]]] = []
        self.outputs: dict[str, Matrix] = {}
        self._values = dict(inputs)
        self._pinned = {matrix.buffer for matrix in inputs.values()}  # what no step may overwrite
        self._forward()

    def shape(self, name: str) -> tuple[int, int]:
        return self.plan.length(name) * self.n, self.plan.topology.dim(name)

    def call(self, layout: object = None) -> Call:
        return Call(self._options.training, self._options.rng, layout, self._options.exact)

    def _assign_derivatives(self, to_update: Mapping[str, Component]) -> None:
        """Backprop runs only downstream of a component that learns, or of an input that wants a derivative."""
        for name, role in self.roles.items():
            role.to_update = to_update.get(role.node.component)
            if Property.UPDATABLE in role.has and role.to_update and role.to_update.learning_rate:
                self.derived.add(name)
        for stage in self.plan.stages:
            if any(name in self.derived or self.plan.sources[name] & self.derived for name in stage.names):
                self.derived.update(stage.names)
        roles = [role for name, role in self.roles.items() if name in self.derived]
        users = Counter(role.node.component for role in roles)
        for role in roles:
            role.wants_derivative = True
            several = users[role.node.component] > 1 or len(role.node.steps) > 1
            plain = {Property.SIMPLE, Property.UPDATABLE} <= role.has and Property.USES_MEMO not in role.has
            role.consolidated = bool(several and plain and role.to_update)

    def _forward(self) -> None:
        self.lap("", "")
        for number, stage in enumerate(self.plan.stages):
            name = stage.names[0]
            if stage.recurrent:
                self._run_recurrence(stage)
            elif name in self.roles:
                self._run_node(stage, self.roles[name], number)
            else:
                self.outputs[name] = self._gather(self.plan.nodes[name].whole, self.plan.topology.dim(name))[0]
                self._pinned.add(self.outputs[name].buffer)
            for source in (source for name in stage.names for source in self.plan.sources[name]):
                if self.plan.last_read[source] == number:
                    self._values.pop(source, None)
        self._values.clear()
        self._pinned.clear()

    def lap(self, name: str, phase: str) -> None:
        if self._profile:
            self._profile.lap(name, phase)

    def _run_node(self, stage: Stage, role: Role, number: int) -> None:
        step, component = role.node.whole, role.component
        x, is_copy = self._input(role, step, step.blocks)
        in_place = Property.PROPAGATE_IN_PLACE in role.has and not (
            role.wants_derivative and Property.BACKPROP_NEEDS_INPUT in role.has
        )
        if in_place and x.shape == self.shape(step.name) and (is_copy or self._is_spent(step, x, number)):
            y = x
        else:
            make = self.device.zeros if Property.PROPAGATE_ADDS in role.has else self.device.empty
            y = make(len(step.outputs) * self.n, component.output_dim)
        self._values[step.name] = y
        record = self._propagate(role, step, x, y)
        if role.wants_derivative:
            self.tape.append((stage, [self._pin(record)], {step.name: record}))

    def _is_spent(self, step: Step, x: Matrix, number: int) -> bool:
        """Whether nothing else will read the matrix that x is a view of."""
        source = step.blocks[0].links[0].source or ""
        return self.plan.last_read[source] == number and x.buffer not in self._pinned and x.is_contiguous

    def _run_recurrence(self, stage: Stage) -> None:
        roles = [self.roles[name] for name in stage.names]
        for role in roles:
            self._start_recurrent(role)
        records = [self._run_step(self.roles[step.name], step) for step in self.plan.schedule(stage)]
        if not roles[0].wants_derivative:
            return
        wholes = {}
        for role in roles:
            whole, y = role.node.whole, self._values[role.node.name]
            x = self._input(role, whole, whole.blocks)[0] if role.consolidated or role.lifted else None
            wholes[whole.name] = self._pin(self._record(role, whole, x, y, self.call()))
        self.tape.append((stage, [self._pin(record) for record in records], wholes))

    def _start_recurrent(self, role: Role) -> None:
        make = self.device.zeros if Property.PROPAGATE_ADDS in role.has and not role.lifted else self.device.empty
        y = self._values[role.node.name] = make(*self.shape(role.node.name))
        if role.lifted:
            linear: Any = role.component
            x = self._input(role, role.node.whole, role.lifted_blocks())[0]
            x.project(y, linear.linear_params, plus=linear.bias)
            self.lap(role.node.component, "forward")

    def _run_step(self, role: Role, step: Step) -> Record:
        x = self._input(role, step, role.inner(step))[0]
        y = self._values[step.name].row_range(step.start * self.n, len(step.outputs) * self.n)
        if not role.lifted:
            return self._propagate(role, step, x, y)
        x.project(y, role.component.linear_params, plus=y)  # type: ignore[attr-defined]
        self.lap(role.node.component, "forward")
        return Record(step, None, None, self.call())

    def _propagate(self, role: Role, step: Step, x: Any, y: Matrix) -> Record:
        if self.n not in step.layouts:
            step.layouts[self.n] = role.component.layout(*step.indexes(self.n))
        call = self.call(step.layouts[self.n])
        role.component.propagate(x, y, call)
        if self._store_stats and step.kept and Property.STORES_STATS in role.has:
            role.component.store_stats(x, y, call)
        self.lap(role.node.component, "forward")
        sliced_later = role.consolidated and step is not role.node.whole
        return self._record(role, step, None if sliced_later else x, y, call)

    def _record(self, role: Role, step: Step, x: Any, y: Matrix, call: Call) -> Record:
        x = x if role.wants_derivative and Property.BACKPROP_NEEDS_INPUT in role.has else None
        return Record(
            step, x, y if role.wants_derivative and Property.BACKPROP_NEEDS_OUTPUT in role.has else None, call
        )

    def _pin(self, record: Record) -> Record:
        kept = [block for _, block in record.x.parts] if isinstance(record.x, Spliced) else [record.x]
        self._pinned.update(matrix.buffer for matrix in (*kept, record.y) if matrix)
        return record

    def _input(self, role: Role, step: Step, blocks: list[Block]) -> tuple[Any, bool]:
        """The component's x, and whether it is a copy that nothing else reads."""
        rows, cols = len(step.inputs) * self.n, role.component.input_dim
        if role.spliced:
            parts = [(block.start, self._block(block, rows)) for block in blocks if block.links]
            return Spliced(rows, cols, parts), False
        x, is_copy = self._gather(step, cols)
        if Property.INPUT_CONTIGUOUS in role.has and not x.is_contiguous:
            return contiguous(x), True
        return x, is_copy

    def _block(self, block: Block, rows: int) -> Matrix:
        view = block.view(self._values, self.n)
        return view or block.pull(self.device.empty(rows, block.width), self._values, self.n)

    def _gather(self, step: Step, cols: int) -> tuple[Matrix, bool]:
        if len(step.blocks) == 1 and (view := step.blocks[0].view(self._values, self.n)):
            return view, False
        x = self.device.empty(len(step.inputs) * self.n, cols)
        for block in step.blocks:
            block.pull(x.columns(block.start, block.width), self._values, self.n)
        return x, True
