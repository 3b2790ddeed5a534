"""The forward pass of the pitch search, as machine code: each frame depends on the one before, so numpy cannot do it.

    cost_t(i) = local_t(i) + min over j of [cost_t-1(j) + penalty (i - j)^2]

The best j never falls as i rises. So states are taken a vector at a time, the middle one first, and each vector tries
only the j between those of its finished neighbours. That is n log n work for a frame, in place of n^2.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet.devices.cpu.codegen.arguments import Address, Integer, Real, read_arguments
from nnet.devices.cpu.codegen.compiler import this_host
from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.host import Host
from nnet.integers import round_up
from nnet.speech import native

_UNREACHABLE = 1e30  # the local cost of the states that pad the last vector


class _Arguments(NamedTuple):
    width: Integer  # the states, padded to whole vectors
    penalty: Real
    order: Address  # see `_middle_first`
    local: Address
    costs: Address
    next_costs: Address
    previous: Address


class Viterbi:
    def __init__(self, num_states: int, penalty: float) -> None:
        lanes = this_host().lanes
        self._num_states, self._penalty, self._width = num_states, penalty, round_up(num_states, lanes)
        self._order = np.array(_middle_first(0, self._width, self._width, lanes), np.int32)
        self._costs = np.zeros(self._width, np.float32)
        self._costs[num_states:] = _UNREACHABLE

    def advance(self, local_costs: np.ndarray) -> np.ndarray:
        """For [frames, states] costs, the best state before each: [frames, states]."""
        frames, states = local_costs.shape
        local = np.full((frames, self._width), _UNREACHABLE, np.float32)
        local[:, :states] = local_costs
        previous = np.zeros((frames, self._width + 2), np.int32)  # with the bounds of the first and last vectors
        previous[:, -1] = states - 1
        arrays = self._order, local, self._costs, np.empty_like(self._costs), previous
        native.run(_forward_source, (), _Arguments(self._width, self._penalty, *arrays), frames)
        return previous[:, :states].astype(np.int16)

    def best_state(self) -> int:
        return int(self._costs.argmin())


def _middle_first(start: int, stop: int, width: int, lanes: int) -> list[tuple[int, int, int]]:
    """For each vector of states from `start` to `stop`: its first state, and the two whose best j bound its own."""
    if start == stop:
        return []
    middle = start + (stop - start) // lanes // 2 * lanes
    bounds = start - 1 if start else width, stop if stop < width else width + 1
    halves = _middle_first(start, middle, width, lanes) + _middle_first(middle + lanes, stop, width, lanes)
    return [(middle, *bounds), *halves]


def _forward_source(host: Host) -> str:
    e = Emitter(host)
    args = read_arguments(e, _Arguments)
    with e.loop("%begin", "%end") as frame:
        local, previous = e.row(args.local, frame, args.width), e.row(args.previous, frame, e.add(args.width, 2))
        lowest = e.variable(e.floats, e.constant(np.inf))
        with e.loop(0, e.times(e.quotient(args.width, e.lanes), 3), 3) as entry:
            first, below, above = (e.lookup(args.order, e.add(entry, column)) for column in range(3))
            cost, state = _best_predecessors(e, args, first, e.lookup(previous, below), e.lookup(previous, above))
            cost = e.arithmetic("fadd", cost, e.load(e.at(local, first)))
            e.store(e.at(args.next_costs, first), cost)
            numbers = e.let(f"fptosi {e.floats} {state} to {e.ints}")
            e.do(f"store {e.ints} {numbers}, ptr {e.at(previous, first)}, align 4")
            e.set(lowest, e.choose(e.let(f"fcmp olt {e.floats} {cost}, {e.get(lowest)}"), cost, e.get(lowest)))
        # The least cost is made 0, which keeps float32 precise.
        least = e.splat(e.call("float", f"vector.reduce.fmin.v{e.lanes}f32", (e.floats, e.get(lowest))))
        with e.loop(0, args.width, e.lanes) as first:
            e.store(e.at(args.costs, first), e.arithmetic("fsub", e.load(e.at(args.next_costs, first)), least))
    return e.source()


def _best_predecessors(e: Emitter, args: _Arguments, first: str, lowest: str, highest: str) -> tuple[str, str]:
    """For a vector of states: the least cost of coming from one of `lowest` to `highest`, and the first that has it."""
    states = e.let(f"sitofp {e.ints} {e.let(f'add {e.ints} {e.splat_index(first)}, {e.lane_numbers}')} to {e.floats}")
    best_cost, best_state = e.variable(e.floats, e.constant(np.inf)), e.variable(e.floats, "zeroinitializer")
    with e.loop(lowest, e.add(highest, 1)) as source:
        candidate = e.splat(e.let(f"sitofp i64 {source} to float"))
        jump = e.arithmetic("fsub", candidate, states)
        penalty = e.arithmetic("fmul", e.arithmetic("fmul", jump, jump), e.splat(args.penalty))
        cost = e.arithmetic("fadd", penalty, e.broadcast(e.at(args.costs, source)))
        is_better = e.let(f"fcmp olt {e.floats} {cost}, {e.get(best_cost)}")
        e.set(best_cost, e.choose(is_better, cost, e.get(best_cost)))
        e.set(best_state, e.choose(is_better, candidate, e.get(best_state)))
    return e.get(best_cost), e.get(best_state)
