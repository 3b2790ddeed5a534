"""The backward pass over the tape of a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nnet.components import Call, Property
from nnet.devices import Matrix, Spliced, assign, contiguous
from nnet.errors import ConfigError
from nnet.runtime.executor import Record, Role, Run
from nnet.runtime.links import Block, Link
from nnet.runtime.plan import Step


def _rows(x: Any, start: int, count: int) -> Any:
    """Some rows of a Matrix, a Spliced or None."""
    if x is None or count == x.rows:
        return x
    if isinstance(x, Spliced):
        return Spliced(count, x.cols, [(column, block.row_range(start, count)) for column, block in x.parts])
    return x.row_range(start, count)


class Backward:
    def __init__(self, run: Run) -> None:
        self._run, self._device, self._n = run, run.device, run.n
        self._totals: dict[str, Matrix] = {}  # the derivative so far of each node
        self._updates: dict[str, list[tuple[Role, Any, Any, Matrix]]] = defaultdict(list)

    def run(self, derivatives: Mapping[str, Matrix]) -> dict[str, Matrix]:
        run = self._run
        run.lap("(objective)", "backward")
        for name, dy in derivatives.items():
            if dy.shape != run.outputs[name].shape:
                raise ConfigError(f"the derivative of '{name}' must have shape {run.shape(name)}, not {dy.shape}")
            self._scatter(run.plan.nodes[name].whole.blocks, dy)
        run.outputs = {}
        waiting = [role.node.component for role in run.roles.values() if role.consolidated]
        while run.tape:
            stage, records, wholes = run.tape.pop()
            for record in reversed(records):
                self._step(run.roles[record.step.name], record, wholes[record.step.name], stage.recurrent)
            for name, record in wholes.items():
                role = run.roles[name]
                self._finish(role, record)
                if role.consolidated:
                    waiting.remove(role.node.component)
                    if role.node.component not in waiting:
                        self._update(role)
        return {name: self._total(name) for name in run.input_derivatives}

    def _total(self, name: str) -> Matrix:
        if name not in self._totals:
            self._totals[name] = self._device.zeros(*self._run.shape(name))
        return self._totals[name]

    def _step(self, role: Role, record: Record, whole: Record, recurrent: bool) -> None:
        step, x, y, call = record
        start, rows = step.start * self._n, len(step.outputs) * self._n
        if not step.kept and Property.SIMPLE in role.has:
            return
        dy = self._total(step.name).row_range(start, rows)
        if role.consolidated:
            x = _rows(whole.x, start, rows)
        to_update = None if role.consolidated or role.lifted else role.to_update
        self._backprop(role, step, role.inner(step), (x, y, dy), to_update, call, not (recurrent or role.consolidated))

    def _finish(self, role: Role, record: Record) -> None:
        """After a node's last step: the products that were lifted, and its share of a consolidated update."""
        step, x, y, call = record
        if step.kept and (role.lifted or role.consolidated):
            dy = self._total(step.name)
            if role.lifted:
                to_update = None if role.consolidated else role.to_update
                self._backprop(role, step, role.lifted_blocks(), (x, y, dy), to_update, call, False)
            if role.consolidated:
                kept = (_rows(each, step.kept.start * self._n, len(step.kept) * self._n) for each in (x, y, dy))
                self._updates[role.node.component].append((role, *kept))  # type: ignore[arg-type]
        self._totals.pop(step.name, None)

    def _backprop(
        self, role: Role, step: Step, blocks: list[Block], given: tuple, to_update: Any, call: Call, own_dy: bool
    ) -> None:
        x, y, dy = given
        blocks = [block for block in blocks if any(link.source in self._run.derived for link in block.back)]
        if not blocks and (to_update is None or Property.UPDATABLE not in role.has):
            return
        dy = contiguous(dy) if Property.OUTPUT_CONTIGUOUS in role.has else dy
        dx, to_scatter = self._input_derivative(role, step, blocks, dy if own_dy else None) if blocks else (None, [])
        matrices = x, y, dy, dx
        if len(step.kept) < len(step.outputs) and Property.SIMPLE in role.has and Property.USES_MEMO not in role.has:
            matrices = tuple(_rows(each, step.kept.start * self._n, len(step.kept) * self._n) for each in matrices)  # type: ignore[assignment]
        role.component.backprop(*matrices, to_update, call)
        for some, derivative in to_scatter:
            self._scatter(some, derivative)
        self._run.lap(role.node.component, "backward")

    def _input_derivative(
        self, role: Role, step: Step, blocks: list[Block], spare: Matrix | None
    ) -> tuple[Any, list[tuple[list[Block], Matrix]]]:
        """A dx for the component, and the pieces of it that are not views of their sources' derivatives."""
        rows, cols = len(step.inputs) * self._n, role.component.input_dim
        if role.spliced:
            parts, copies = [], []
            for block in blocks:
                if not (dx := self._direct(block)):
                    dx = self._device.zeros(rows, block.width)
                    copies.append(([block._replace(start=0)], dx))
                parts.append((block.start, dx))
            return Spliced(rows, cols, parts), copies
        if Property.BACKPROP_ADDS in role.has:
            dx = self._direct(blocks[0]) if len(step.blocks) == 1 else None
            if dx and (dx.is_contiguous or Property.INPUT_CONTIGUOUS not in role.has):
                return dx, []
            dx = self._device.zeros(rows, cols)
        elif spare and Property.BACKPROP_IN_PLACE in role.has and spare.shape == (rows, cols) and spare.is_contiguous:
            dx = spare
        else:
            dx = self._device.empty(rows, cols)
        return dx, [(blocks, dx)]

    def _direct(self, block: Block) -> Matrix | None:
        if len(block.back) == 1 and (link := block.back[0]).is_plain(self._n):
            return link.view(self._total(link.source or ""), block.width, self._n)
        return None

    def _is_first_and_whole(self, link: Link, shape: tuple[int, int]) -> bool:
        source = link.source or ""
        whole = link.step == 1 and link.count == len(link.positions) and shape == self._run.shape(source)
        return whole and source not in self._totals

    def _scatter(self, blocks: list[Block], dx: Matrix) -> None:
        """Add dx to the sources' derivatives. The last source to want all of it, unscaled, takes it over."""
        links = [(block, link) for block in blocks for link in block.back if link.source in self._run.derived]
        for number, (block, link) in enumerate(links, 1):
            source, columns = link.source or "", dx.columns(block.start, block.width)
            if not self._is_first_and_whole(link, columns.shape):
                link.push(columns, self._total(source), self._n)
            elif number == len(links) and link.scale == 1 and block.width == dx.cols:
                self._totals[source] = dx
            else:
                self._totals[source] = self._device.empty(*columns.shape)
                link.push(columns, self._totals[source], self._n, add=False)

    def _update(self, role: Role) -> None:
        """One call for all the rows of a component, as the natural gradient depends on how rows are grouped."""
        if shares := self._updates.pop(role.node.component, None):
            x, y, dy = (self._stacked([share[k] for share in shares]) for k in (1, 2, 3))
            dy = contiguous(dy) if Property.OUTPUT_CONTIGUOUS in role.has else dy
            role.component.backprop(x, y, dy, None, role.to_update, self._run.call())
            self._run.lap(role.node.component, "backward")

    def _stacked(self, pieces: list[Any]) -> Any:
        if len(pieces) == 1 or pieces[0] is None:
            return pieces[0]
        whole, start = self._device.zeros(sum(piece.rows for piece in pieces), pieces[0].cols), 0
        for piece in pieces:
            for column, block in Spliced.of(piece).parts:
                assign(whole.row_range(start, piece.rows).columns(column, block.cols), block)
            start += piece.rows
        return whole
