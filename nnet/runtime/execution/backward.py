"""The backward pass: it reads the tape of a forward pass from the end.

Each node has one matrix for its derivative, to which its readers add. By the time that its own steps come off the
tape, all of them have done so. `ActiveNode` explains hoisted and housed blocks, and deferred updates.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

from nnet.components import Call, Component
from nnet.devices import Matrix, Spliced, assign, contiguous
from nnet.errors import ConfigError
from nnet.runtime.execution.active_node import ActiveNode
from nnet.runtime.execution.forward import ForwardPass, Input, SavedStage, SavedStep
from nnet.runtime.planning.links import ColumnBlock, Link
from nnet.runtime.planning.steps import PlanStep

_Rows = TypeVar("_Rows", bound=Input | None)

# Derivatives that have yet to be added to those of their sources, each with the blocks of columns that it holds.
_ToScatter: TypeAlias = list[tuple[Matrix, list[ColumnBlock]]]


class _Operands(NamedTuple):
    """What a component's backprop reads. x and y are None unless it needs them."""

    x: Input | None
    y: Matrix | None
    dy: Matrix

    def row_range(self, start: int, count: int) -> _Operands:
        return _Operands(
            _row_range(self.x, start, count), _row_range(self.y, start, count), _row_range(self.dy, start, count)
        )


def _row_range(matrix: _Rows, start: int, count: int) -> _Rows:
    if matrix is None or count == matrix.rows:
        return matrix
    if isinstance(matrix, Spliced):
        parts = [(column, block.row_range(start, count)) for column, block in matrix.parts]
        return cast("_Rows", Spliced(count, matrix.cols, parts))
    return cast("_Rows", matrix.row_range(start, count))


class BackwardPass:
    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward
        self._device = forward.device
        self._sequences = forward.sequences
        self._derivatives: dict[str, Matrix] = {}  # by node: the sum so far
        self._whole_dx: dict[str, Matrix] = {}  # the dx of each node in this recurrence that houses another
        # For deferred updates, by component: the rows of the nodes that are done, and how many nodes are not.
        self._deferred_rows: dict[str, list[_Operands]] = defaultdict(list)
        self._nodes_to_come = Counter(node.plan.component for node in forward.nodes.values() if node.defers_update)

    def run(self, output_derivatives: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """Returns the derivatives of the inputs. The tape is used up, so that its memory is freed along the way."""
        forward = self._forward
        if forward.profile:
            forward.profile.lap("(objective)", "backward")
        for name, dy in output_derivatives.items():
            if dy.shape != forward.outputs[name].shape:
                raise ConfigError(f"the derivative of '{name}' must have shape {forward.shape(name)}, not {dy.shape}")
            self._scatter(dy, forward.plan.nodes[name].whole.blocks)
        forward.outputs = {}
        while forward.tape:
            stage = forward.tape.pop()
            self._house_derivatives(stage)
            for saved in reversed(stage.steps):
                self._backprop_step(stage, saved)
            for name, whole in stage.wholes.items():
                self._finish_node(forward.nodes[name], whole)
        return {name: self._derivative(name) for name in forward.options.input_derivatives}

    def _derivative(self, name: str) -> Matrix:
        if name not in self._derivatives:
            self._derivatives[name] = self._device.zeros(*self._forward.shape(name), self._forward.storage_type(name))
        return self._derivatives[name]

    def _house_derivatives(self, stage: SavedStage) -> None:
        self._whole_dx = {}
        for name in stage.wholes:
            node = self._forward.nodes[name]
            if node.housed_blocks:
                dx = self._whole_dx[name] = self._device.zeros(self._forward.shape(name)[0], node.component.input_dim)
                for source, block in node.housed_blocks.items():
                    self._derivatives[source] = dx.columns(block.start, block.width)

    def _backprop_step(self, stage: SavedStage, saved: SavedStep) -> None:
        step, x, y, call = saved
        node = self._forward.nodes[step.name]
        if node.promises.simple and not step.with_derivative:
            return
        start, count = step.start * self._sequences, len(step.outputs) * self._sequences
        dy = self._derivative(step.name).row_range(start, count)
        if node.defers_update:
            x = _row_range(stage.wholes[step.name].x, start, count)
        to_update = None if node.defers_update or node.hoisted_blocks else node.to_update
        may_overwrite_dy = not (stage.is_recurrent or node.defers_update)
        self._backprop(node, step, node.looped_blocks(step), _Operands(x, y, dy), call, to_update, may_overwrite_dy)

    def _finish_node(self, node: ActiveNode, whole: SavedStep) -> None:
        """After the node's first step, which is the last to come off the tape: what is done for all steps at once."""
        step, x, y, call = whole
        component = node.plan.component
        if step.with_derivative and (node.hoisted_blocks or node.defers_update):
            operands = _Operands(x, y, self._derivative(step.name))
            if node.hoisted_blocks:
                to_update = None if node.defers_update else node.to_update
                self._backprop(node, step, node.hoisted_blocks, operands, call, to_update, may_overwrite_dy=False)
            if node.defers_update:
                self._deferred_rows[component].append(operands.row_range(*self._rows_with_derivative(step)))
        self._derivatives.pop(step.name, None)
        if node.defers_update:
            self._nodes_to_come[component] -= 1
            if not self._nodes_to_come[component] and component in self._deferred_rows:
                self._update(node, self._deferred_rows.pop(component))

    def _rows_with_derivative(self, step: PlanStep) -> tuple[int, int]:
        """The first of the step's rows that lie within the deriv-times, and how many do."""
        return step.with_derivative.start * self._sequences, len(step.with_derivative) * self._sequences

    def _backprop(
        self,
        node: ActiveNode,
        step: PlanStep,
        blocks: list[ColumnBlock],
        operands: _Operands,
        call: Call,
        to_update: Component | None,
        may_overwrite_dy: bool,
    ) -> None:
        """Pass the derivative on to the sources of these blocks, and add the gradient to `to_update`."""
        promises, wanted = node.promises, self._forward.wants_derivative
        blocks = [block for block in blocks if any(link.source in wanted for link in block.backward_links)]
        if not blocks and (to_update is None or not promises.updatable):
            return
        if promises.output_contiguous:
            operands = operands._replace(dy=contiguous(operands.dy))

        dx: Input | None = None
        to_scatter: _ToScatter = []
        if blocks and node.is_spliced:
            dx, to_scatter = self._spliced_dx(node, step, blocks)
        elif blocks and node.housed_blocks:
            dx, to_scatter = self._housing_dx(node, step, blocks)
        elif blocks:
            dx, to_scatter = self._plain_dx(node, step, blocks, operands.dy if may_overwrite_dy else None)

        # As in Kaldi, a component that can do without the rows outside the deriv-times does not get them.
        if promises.simple and not promises.uses_memo and len(step.with_derivative) < len(step.outputs):
            start, count = self._rows_with_derivative(step)
            operands, dx = operands.row_range(start, count), _row_range(dx, start, count)
        self._call_component(node, operands, dx, to_update, call)
        for derivative, its_blocks in to_scatter:
            self._scatter(derivative, its_blocks)
        if self._forward.profile:
            self._forward.profile.lap(node.plan.component, "backward")

    def _call_component(
        self, node: ActiveNode, operands: _Operands, dx: Input | None, to_update: Component | None, call: Call
    ) -> None:
        """`backprop` declares matrices, but its promises say where it takes None or a Spliced."""
        x, y, dy, dx = cast("tuple[Matrix, Matrix, Matrix, Matrix]", (*operands, dx))
        with self._forward.options.precisions.of(node.plan.component):
            node.component.backprop(x, y, dy, dx, to_update, call)

    # Where a component writes its dx: straight into the sources' derivatives, if it adds and they are views

    def _spliced_dx(self, node: ActiveNode, step: PlanStep, blocks: list[ColumnBlock]) -> tuple[Spliced, _ToScatter]:
        rows = len(step.inputs) * self._sequences
        parts, to_scatter = [], []
        for block in blocks:
            dx = self._view_of_source(block)
            if dx is None:
                dx = self._device.zeros(rows, block.width, node.input_type)
                to_scatter.append((dx, [block._replace(start=0)]))
            parts.append((block.start, dx))
        return Spliced(rows, node.component.input_dim, parts), to_scatter

    def _housing_dx(self, node: ActiveNode, step: PlanStep, blocks: list[ColumnBlock]) -> tuple[Matrix, _ToScatter]:
        dx = self._whole_dx[step.name].row_range(step.start * self._sequences, len(step.inputs) * self._sequences)
        return dx, [(dx, [block for block in blocks if block.links[0].source not in node.housed_blocks])]

    def _plain_dx(
        self, node: ActiveNode, step: PlanStep, blocks: list[ColumnBlock], spare_dy: Matrix | None
    ) -> tuple[Matrix, _ToScatter]:
        promises = node.promises
        shape = len(step.inputs) * self._sequences, node.component.input_dim
        if promises.backprop_adds:
            view = self._view_of_source(blocks[0]) if len(step.blocks) == 1 else None
            if view and (not promises.input_contiguous or view.is_contiguous):
                return view, []
            dx = self._device.zeros(*shape, node.input_type)
        elif promises.backprop_in_place and spare_dy and spare_dy.shape == shape and spare_dy.is_contiguous:
            dx = spare_dy
        else:
            dx = self._device.empty_as(node.input_type, *shape)
        return dx, [(dx, blocks)]

    def _view_of_source(self, block: ColumnBlock) -> Matrix | None:
        if len(block.backward_links) != 1:
            return None
        link = block.backward_links[0]
        if not link.is_plain_view(self._sequences):
            return None
        return link.view(self._derivative(link.source), block.width, self._sequences)

    def _scatter(self, dx: Matrix, blocks: list[ColumnBlock]) -> None:
        """Add dx to the derivatives of the blocks' sources. Afterwards dx may be one of those."""
        wanted = self._forward.wants_derivative
        links = [(block, link) for block in blocks for link in block.backward_links if link.source in wanted]
        for number, (block, link) in enumerate(links, 1):
            columns = dx.columns(block.start, block.width)
            storage_type = self._forward.storage_type(link.source)
            if link.source in self._derivatives or not self._covers_source(link, columns):
                link.backprop(columns, self._derivative(link.source), self._sequences)
            elif (
                number == len(links) and link.scale == 1 and block.width == dx.cols and dx.storage_type is storage_type
            ):
                self._derivatives[link.source] = dx  # no other link needs it, so there is nothing to copy
            else:
                self._derivatives[link.source] = self._device.empty_as(storage_type, *columns.shape)  # nor to clear
                link.backprop(columns, self._derivatives[link.source], self._sequences, add=False)

    def _covers_source(self, link: Link, columns: Matrix) -> bool:
        """Whether these columns are the source's whole matrix, row for row."""
        return link.is_full and link.spacing == 1 and columns.shape == self._forward.shape(link.source)

    # Deferred updates

    def _update(self, node: ActiveNode, shares: list[_Operands]) -> None:
        """One call for the gradient, on the rows of every node that has this component."""
        x, y, dy = shares[0]
        if len(shares) > 1:
            x = x and self._stacked([share.x for share in shares if share.x])
            y = y and self._stacked([share.y for share in shares if share.y])
            dy = self._stacked([share.dy for share in shares])
        if node.promises.output_contiguous:
            dy = contiguous(dy)
        self._call_component(node, _Operands(x, y, dy), None, node.to_update, self._forward.new_call())
        if self._forward.profile:
            self._forward.profile.lap(node.plan.component, "backward")

    def _stacked(self, pieces: Sequence[Input]) -> Matrix:
        stack = self._device.zeros(sum(piece.rows for piece in pieces), pieces[0].cols)
        start = 0
        for piece in pieces:
            for column, block in Spliced.of(piece).parts:
                assign(stack.row_range(start, piece.rows).columns(column, block.cols), block)
            start += piece.rows
        return stack
