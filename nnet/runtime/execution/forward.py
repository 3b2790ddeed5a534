"""The forward pass over a plan. It leaves a tape of whatever the backward pass will need.

Each node gets one matrix, which is dropped after the last stage that reads it. A component's x is a view of its
source where that is possible, and its y overwrites x where nothing will need x again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from nnet.components import Call, Component
from nnet.components.contract.protocols import is_replayable
from nnet.devices import Device, Matrix, Spliced, contiguous, copy
from nnet.devices.kernels.storage import FLOAT32, StorageType
from nnet.devices.replay.loops import repeat
from nnet.errors import ConfigError
from nnet.graph.topology import Stage
from nnet.indexes import Indexes
from nnet.runtime.execution.active_node import ActiveNode, activate, choose_bf16_storage, prepare_backward
from nnet.runtime.execution.profile import Profile
from nnet.runtime.planning.links import ColumnBlock
from nnet.runtime.planning.plan import Plan
from nnet.runtime.planning.steps import PlanStep
from nnet.runtime.precision.precisions import Precisions

if TYPE_CHECKING:
    from numpy.random import Generator

    from nnet.components.contract.protocols import LinearMap

# A component's x or dx. It is Spliced only for a plain `LinearMap`, which takes that wherever a Matrix is declared.
Input: TypeAlias = Matrix | Spliced

_WORTH_FREEING = 1 << 15  # numbers


class PassOptions(NamedTuple):
    training: bool
    rng: Generator | None
    to_update: Mapping[str, Component]  # by component: where the backward pass is to add its gradient
    input_derivatives: Collection[str]  # the input nodes whose derivatives the backward pass is to give
    store_stats: bool
    exact: bool  # see `Call`
    at_inference: Collection[str] = ()  # the components that behave as at inference, even in training
    precisions: Precisions = Precisions()


class SavedStep(NamedTuple):
    """A step on the tape. x and y are None unless its backprop needs them."""

    step: PlanStep
    x: Input | None
    y: Matrix | None
    call: Call


class SavedStage(NamedTuple):
    is_recurrent: bool
    steps: list[SavedStep]  # in the order in which they ran
    wholes: dict[str, SavedStep]  # by node: all its steps as one, for hoisted products and deferred updates


class ForwardPass:
    """The constructor runs the pass. `outputs` then has a matrix for each output node."""

    def __init__(
        self,
        plan: Plan,
        sequences: int,
        device: Device,
        inputs: Mapping[str, Matrix],
        options: PassOptions,
        profile: Profile | None,
    ) -> None:
        self.plan = plan
        self.sequences = sequences
        self.device = device
        self.options = options
        self.profile = profile
        for name in plan.inputs:
            if inputs[name].shape != self.shape(name):
                raise ConfigError(f"'{name}' must have shape {self.shape(name)}, not {inputs[name].shape}")

        self.nodes = activate(plan)
        if device.bf16_activations and options.precisions.usual == "bf16":
            choose_bf16_storage(plan, self.nodes, options.precisions)
        self.wants_derivative: set[str] = set()  # names of nodes, inputs included
        if options.to_update or options.input_derivatives:
            self.wants_derivative = prepare_backward(plan, self.nodes, options.to_update, options.input_derivatives)
        self.tape: list[SavedStage] = []
        self.outputs: dict[str, Matrix] = {}
        self._values = dict(inputs)  # the matrices that a stage has yet to read
        self._whole_inputs: dict[str, Matrix] = {}  # the x of each node in this recurrence that houses another
        self._protected = {matrix.buffer for matrix in inputs.values()}  # what no step may overwrite
        self._run()

    def shape(self, name: str) -> tuple[int, int]:
        """The shape of a node's matrix."""
        return len(self.plan.keys(name)) * self.sequences, self.plan.dim(name)

    def storage_type(self, name: str) -> StorageType:
        """How a node's matrix and its derivative are stored."""
        return self.nodes[name].output_type if name in self.nodes else FLOAT32

    def new_call(self, layout: object = None) -> Call:
        return Call(self.options.training, self.options.rng, layout, self.options.exact)

    def _run(self) -> None:
        if self.profile:
            self.profile.lap()
        plan = self.plan
        for number, stage in enumerate(plan.stages):
            if stage.recurrent:
                self._run_recurrence(stage)
            elif stage.names[0] in self.nodes:
                self._run_node(self.nodes[stage.names[0]], number)
            else:
                self._run_output(stage.names[0])
            for name in stage.names:
                for source in plan.sources[name]:
                    if plan.last_read[source] == number:
                        self._values.pop(source, None)
        self._values.clear()
        self._protected.clear()

    def _run_output(self, name: str) -> None:
        output, is_copy = self._gather(self.plan.nodes[name].whole, self.plan.dim(name), FLOAT32)
        if name in self.plan.node_of_state and not is_copy and output.buffer.capacity - output.size > _WORTH_FREEING:
            output = copy(output)  # a stream's state is a few rows, which must not keep a whole batch's matrix alive
        self.outputs[name] = output
        self._protected.add(output.buffer)

    # A node outside any recurrence has one step

    def _run_node(self, node: ActiveNode, stage_number: int) -> None:
        step = node.plan.whole
        if node.has_repeated_block and not node.wants_derivative and not self.device.prefers_large_products:
            self._values[step.name] = self._multiply_before_repeating(node, step)
            return
        x, is_copy = self._input(node, step, step.blocks)
        shape = len(step.outputs) * self.sequences, node.component.output_dim
        if (
            node.may_overwrite_x
            and isinstance(x, Matrix)
            and (x.shape, x.storage_type) == (shape, node.output_type)
            and (is_copy or self._may_overwrite(x, step, stage_number))
        ):
            y = x
        elif node.promises.propagate_adds:
            y = self.device.zeros(*shape, node.output_type)
        else:
            y = self.device.empty_as(node.output_type, *shape)
        self._values[step.name] = y
        call = self._propagate(node, step, x, y)
        if node.wants_derivative:
            x_will_do = node.can_recompute_y and isinstance(x, Matrix) and x.buffer in self._protected
            saved = SavedStep(step, x, None, call) if x_will_do else self._save(node, step, x, y, call)
            self.tape.append(SavedStage(False, [saved], {step.name: saved}))

    def _multiply_before_repeating(self, node: ActiveNode, step: PlanStep) -> Matrix:
        """A linear map's y. See `ActiveNode.has_repeated_block`."""
        *others, last = step.blocks
        link, rows = last.links[0], len(step.outputs) * self.sequences
        few = self._values[link.source][: (int(link.positions.max()) + 1) * self.sequences, : last.width]
        product, y = (self.device.empty(count, node.component.output_dim) for count in (few.rows, rows))
        self._multiply(node, Spliced(few.rows, last.start + last.width, [(last.start, few)]), product, is_first=True)
        x = self._read(others, self.device.empty(rows, last.start))
        link.read(y, {link.source: product}, self.sequences, add=False)
        self._multiply(node, Spliced(rows, last.start + last.width, [(0, x)]), y, is_first=False)
        return y

    def _may_overwrite(self, view: Matrix, step: PlanStep, stage_number: int) -> bool:
        """Whether nothing will read again the matrix that this step's input is a view of."""
        source = step.blocks[0].links[0].source
        is_last_reader = self.plan.last_read[source] == stage_number
        return is_last_reader and view.buffer not in self._protected and view.is_contiguous

    # In a recurrence the nodes alternate, and each step fills some rows of its node's matrix

    def _run_recurrence(self, stage: Stage) -> None:
        nodes = [self.nodes[name] for name in stage.names]
        self._start_matrices(nodes)
        schedule = self.plan.schedule(stage)
        if self._may_skip_python(nodes) and schedule.loop:
            self._run_steps(schedule.prologue())
            repeat(self.device, schedule.loop.iterations, lambda n: self._run_steps(schedule.iteration(n)))
            self._run_steps(schedule.epilogue())
        elif saved_steps := self._run_steps(schedule):
            self.tape.append(SavedStage(True, saved_steps, {node.plan.name: self._save_whole(node) for node in nodes}))
        self._whole_inputs.clear()

    def _may_skip_python(self, nodes: list[ActiveNode]) -> bool:
        """Whether the steps do nothing but issue commands. In training they draw masks, count rows and fill a tape."""
        if self.options.training or self.profile:
            return False
        return all(is_replayable(node.component) and not node.wants_derivative for node in nodes)

    def _start_matrices(self, nodes: list[ActiveNode]) -> None:
        for node in nodes:
            if node.housed_blocks:
                x = self.device.empty(self.shape(node.plan.name)[0], node.component.input_dim)
                self._whole_inputs[node.plan.name] = x
                for source, block in node.housed_blocks.items():
                    self._values[source] = x.columns(block.start, block.width)
        for node in nodes:
            name = node.plan.name
            if name not in self._values:
                is_added_to = node.promises.propagate_adds and not node.hoisted_blocks
                allocate = self.device.zeros if is_added_to else self.device.empty
                self._values[name] = allocate(*self.shape(name))
            if node.hoisted_blocks:
                x_of_all_steps, _ = self._input(node, node.plan.whole, node.hoisted_blocks)
                self._multiply(node, x_of_all_steps, self._values[name], is_first=True)

    def _run_steps(self, steps: Iterable[PlanStep]) -> list[SavedStep]:
        """Run the steps, and return those that the backward pass will need."""
        saved_steps = []
        for step in steps:
            node = self.nodes[step.name]
            y = self._rows_of(step, self._values[step.name])
            x = self._input_of_step(node, step, y)
            if node.hoisted_blocks:
                self._multiply(node, x, y, is_first=False)
                call = self.new_call()
            else:
                call = self._propagate(node, step, x, y)
            if node.wants_derivative:
                has_x_in_whole = node.hoisted_blocks or (node.defers_update and step is not node.plan.whole)
                saved_steps.append(self._save(node, step, None if has_x_in_whole else x, y, call))
        return saved_steps

    def _rows_of(self, step: PlanStep, matrix: Matrix) -> Matrix:
        return matrix.row_range(step.start * self.sequences, len(step.outputs) * self.sequences)

    def _input_of_step(self, node: ActiveNode, step: PlanStep, y: Matrix) -> Input:
        if node.housed_blocks:
            x = self._rows_of(step, self._whole_inputs[step.name])  # some of it is there already
            return self._read(step.blocks, x)
        if node.may_read_x_into_y and len(step.blocks) > 1:
            return self._read(step.blocks, y)
        return self._input(node, step, node.looped_blocks(step))[0]

    def _multiply(self, node: ActiveNode, x: Input, y: Matrix, is_first: bool) -> None:
        """Some blocks' share of a linear map. The first share starts from the bias, and the others add to y."""
        linear = cast("LinearMap", node.component)
        with self.options.precisions.of(node.plan.component):
            Spliced.of(x).project(y, linear.linear_params, plus=linear.bias if is_first else y)
        if self.profile:
            self.profile.lap(node.plan.component)

    def _save_whole(self, node: ActiveNode) -> SavedStep:
        """Once the recurrence has run, the x of all steps is a few views, or one copy."""
        whole = node.plan.whole
        x: Input | None = self._whole_inputs.get(whole.name)
        if x is None and (node.defers_update or node.hoisted_blocks):
            x, _ = self._input(node, whole, whole.blocks)
        return self._save(node, whole, x, self._values[whole.name], self.new_call())

    # One step

    def _propagate(self, node: ActiveNode, step: PlanStep, given: Input, y: Matrix) -> Call:
        x = cast("Matrix", given)
        if self.sequences not in step.layouts:
            rows = Indexes(step.inputs, self.sequences), Indexes(step.outputs, self.sequences)
            step.layouts[self.sequences] = node.component.layout(*rows)
        call = self.new_call(step.layouts[self.sequences])
        if node.plan.component in self.options.at_inference:
            call.training = False
        with self.options.precisions.of(node.plan.component):
            node.component.propagate(x, y, call)
        if call.training and self.options.store_stats and node.promises.stores_stats and step.with_derivative:
            node.component.store_stats(x, y, call)
        if self.profile:
            self.profile.lap(node.plan.component)
        return call

    def _save(self, node: ActiveNode, step: PlanStep, x: Input | None, y: Matrix, call: Call) -> SavedStep:
        """Keep what backprop needs, and protect it from being overwritten."""
        if x is None or not node.promises.backprop_needs_input:
            x = None
        elif isinstance(x, Spliced):
            self._protected.update([block.buffer for _, block in x.parts])
        else:
            self._protected.add(x.buffer)
        if not node.promises.backprop_needs_output:
            return SavedStep(step, x, None, call)
        self._protected.add(y.buffer)
        return SavedStep(step, x, y, call)

    def _input(self, node: ActiveNode, step: PlanStep, blocks: list[ColumnBlock]) -> tuple[Input, bool]:
        """The component's x, and whether it is a copy that nothing else reads. A spliced x has only these blocks."""
        cols = node.component.input_dim
        if node.is_spliced:
            rows = len(step.inputs) * self.sequences
            parts = [(block.start, self._block(block, rows, node.input_type)) for block in blocks if block.links]
            return Spliced(rows, cols, parts), False
        x, is_copy = self._gather(step, cols, node.input_type)
        if node.promises.input_contiguous and not x.is_contiguous:
            return contiguous(x), True
        return x, is_copy

    def _block(self, block: ColumnBlock, rows: int, copy_type: StorageType) -> Matrix:
        matrix = block.view(self._values, self.sequences)
        if matrix is None:
            matrix = self.device.empty_as(copy_type, rows, block.width)
            block.read(matrix, self._values, self.sequences)
        return matrix

    def _gather(self, step: PlanStep, cols: int, copy_type: StorageType) -> tuple[Matrix, bool]:
        """The step's descriptor as one matrix, and whether that is a copy."""
        if len(step.blocks) == 1 and (view := step.blocks[0].view(self._values, self.sequences)):
            return view, False
        return self._read(step.blocks, self.device.empty_as(copy_type, len(step.inputs) * self.sequences, cols)), True

    def _read(self, blocks: list[ColumnBlock], x: Matrix) -> Matrix:
        for block in blocks:
            block.read(x.columns(block.start, block.width), self._values, self.sequences)
        return x
