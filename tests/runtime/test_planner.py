"""The planner by example: a small network, the frames that are supplied and asked for, and the steps that result.

A step is written (node, the frames of its input, the frames of its output).
"""

import pytest

from nnet import ConfigError, Network
from nnet.indexes import BLANK, pack, time_of
from nnet.runtime.planning.plan import Plan

COMPONENTS = """
    input-node name=input dim=1
    component name=f type=TanhComponent dim=1
    component name=mix type=AffineComponent input-dim=2 output-dim=1
    component name=tdnn type=TdnnComponent input-dim=1 output-dim=1 time-offsets=-3,0,1
    component name=sums type=StatisticsExtractionComponent input-dim=1 output-period=3
"""


def network_of(nodes):
    return Network.from_config(COMPONENTS + nodes, rng=0)


def plan_of(nodes, supplied, asked, deriv_times=None):
    return Plan(network_of(nodes).topology, {"input": pack(supplied)}, {"output": pack(asked)}, deriv_times)


def times(keys):
    return time_of(keys).tolist()


def written(some_steps):
    return [(step.name, times(step.inputs), times(step.outputs)) for step in some_steps]


def steps(plan):
    """Those of the components, in the order in which they run."""
    in_order = [step for stage in plan.stages for step in plan.schedule(stage) if plan.nodes[step.name].component]
    return written(in_order)


def links(plan, node):
    """For each block of the node's columns, its links as (source, the position that each row reads, or -1)."""
    return [[(link.source, link.positions.tolist()) for link in block.links] for block in plan.nodes[node].whole.blocks]


def test_only_the_frames_that_are_read_are_computed():
    nodes = """
        component-node name=a component=f input=input
        component-node name=b component=mix input=Append(Offset(a, -1), a)
        component-node name=unused component=f input=b
        output-node name=output input=b
    """
    plan = plan_of(nodes, supplied=range(-5, 10), asked=[0, 3, 6])
    assert steps(plan) == [
        ("a", [-1, 0, 2, 3, 5, 6], [-1, 0, 2, 3, 5, 6]),
        ("b", [0, 3, 6], [0, 3, 6]),
    ]
    assert links(plan, "b") == [[("a", [0, 2, 4])], [("a", [1, 3, 5])]]


def test_missing_context_is_an_error():
    nodes = "output-node name=output input=Offset(input, 2)"
    with pytest.raises(ConfigError, match="'output' cannot be computed at frame 2: 'input' has frames 0 to 3"):
        plan_of(nodes, supplied=range(4), asked=range(4))


def test_if_defined_reads_what_exists_and_failover_reads_the_second_elsewhere():
    nodes = """
        component-node name=a component=f input=input
        output-node name=output input=Append(IfDefined(Offset(input, -1)), Failover(Offset(input, 1), a))
    """
    plan = plan_of(nodes, supplied=[0, 1, 2], asked=[0, 1, 2])
    assert steps(plan) == [("a", [2], [2])]
    assert links(plan, "output") == [
        [("input", [-1, 0, 1])],
        [("input", [1, 2, -1]), ("a", [-1, -1, 0])],
    ]


def test_a_frame_that_many_read_is_computed_once():
    nodes = """
        component-node name=a component=f input=input
        output-node name=output input=Round(a, 3)
    """
    plan = plan_of(nodes, supplied=range(5), asked=range(5))
    assert steps(plan) == [("a", [0, 3], [0, 3])]
    assert links(plan, "output") == [[("a", [0, 0, 0, 1, 1])]]


def test_a_tdnn_orders_its_input_so_that_each_offset_is_a_run_of_rows():
    nodes = """
        component-node name=a component=tdnn input=input
        output-node name=output input=a
    """
    plan = plan_of(nodes, supplied=range(-3, 8), asked=[0, 3, 6])
    assert steps(plan) == [("a", [-3, 0, 3, 6, 1, 4, 7], [0, 3, 6])]


def test_a_tdnn_pads_uneven_frames_with_rows_that_nothing_reads():
    nodes = """
        component-node name=a component=tdnn input=input
        output-node name=output input=a
    """
    plan = plan_of(nodes, supplied=range(-3, 8), asked=[0, 1, 3])
    assert steps(plan) == [("a", [-3, -2, -1, 0, 1, 2, 3, 4], [0, 1, 2, 3])]
    assert plan.keys("a").tolist() == [pack(0), pack(1), BLANK, pack(3)]
    assert links(plan, "a") == [[("input", [0, 1, -1, 3, 4, 5, 6, 7])]]  # only the padding would read frame -1


def test_statistics_take_whichever_frames_of_their_window_exist():
    nodes = """
        component-node name=a component=sums input=input
        output-node name=output input=a
    """
    plan = plan_of(nodes, supplied=range(1, 5), asked=[0, 3])
    assert steps(plan) == [("a", [1, 2, 3, 4], [0, 3])]


RECURRENCE = """
    component-node name=a component=mix input=Append(input, IfDefined(Offset(h, {delay})))
    component-node name=h component=f input=a
    output-node name=output input=h
"""


def test_a_recurrence_does_as_many_frames_in_a_step_as_its_delay_allows():
    plan = plan_of(RECURRENCE.format(delay=-2), supplied=range(5), asked=range(5))
    assert steps(plan) == [
        ("a", [0, 1], [0, 1]),
        ("h", [0, 1], [0, 1]),
        ("a", [2, 3], [2, 3]),
        ("h", [2, 3], [2, 3]),
        ("a", [4], [4]),
        ("h", [4], [4]),
    ]


@pytest.mark.parametrize(("delay", "order"), [(-3, [-6, -3, 0]), (3, [3, 0])])
def test_a_recurrence_starts_where_the_input_ends(delay, order):
    plan = plan_of(RECURRENCE.format(delay=delay), supplied=range(-7, 5), asked=[0])
    assert steps(plan) == [(node, [frame], [frame]) for frame in order for node in ("a", "h")]


def schedule_of(nodes, supplied, asked):
    plan = plan_of(nodes, supplied, asked)
    (stage,) = [stage for stage in plan.stages if stage.recurrent]
    return plan.schedule(stage)


def test_a_long_recurrence_is_a_prologue_a_loop_and_an_epilogue():
    schedule = schedule_of(RECURRENCE.format(delay=-1), supplied=range(1000), asked=range(1000))
    assert written(schedule.prologue()) == [("a", [0], [0])]  # unlike the others, it reads no h
    assert schedule.loop.iterations == 999
    assert written(schedule.iteration(0)) == [("h", [0], [0]), ("a", [1], [1])]
    assert written(schedule.iteration(998)) == [("h", [998], [998]), ("a", [999], [999])]
    assert written(schedule.epilogue()) == [("h", [999], [999])]


def test_a_loop_may_run_backwards_and_take_several_frames_in_a_step():
    schedule = schedule_of(RECURRENCE.format(delay=3), supplied=range(100), asked=range(100))
    assert written(schedule.prologue()) == [("a", [97, 98, 99], [97, 98, 99])]
    assert written(schedule.iteration(0)) == [("h", [97, 98, 99], [97, 98, 99]), ("a", [94, 95, 96], [94, 95, 96])]
    assert written(schedule.epilogue()) == [("h", [1, 2, 3], [1, 2, 3]), ("a", [0], [0]), ("h", [0], [0])]


def test_a_loop_skips_the_frames_that_subsampling_leaves_unread():
    schedule = schedule_of(RECURRENCE.format(delay=-3), supplied=range(100), asked=range(0, 100, 3))
    assert written(schedule.iteration(0)) == [("h", [0], [0]), ("a", [3], [3])]
    assert written(schedule.iteration(1)) == [("h", [3], [3]), ("a", [6], [6])]


def test_a_turn_is_as_long_as_it_takes_for_every_read_to_move_evenly():
    nodes = "component-node name=h component=f input=Sum(Round(input, 3), IfDefined(Offset(h, -1)))\n"
    schedule = schedule_of(nodes + "output-node name=output input=h", supplied=range(100), asked=range(100))
    assert written(schedule.iteration(0)) == [("h", [1], [1]), ("h", [2], [2]), ("h", [3], [3])]  # input at 0, 0 and 3
    assert written(schedule.iteration(1)) == [("h", [4], [4]), ("h", [5], [5]), ("h", [6], [6])]  # and at 3, 3 and 6


def test_a_recurrence_with_no_steady_middle_stays_unrolled():
    gaps = [number * number for number in range(20)]  # the runs between these go side by side, and end one by one
    supplied = [frame for frame in range(400) if frame not in gaps]
    assert schedule_of(RECURRENCE.format(delay=-1), supplied, asked=supplied).loop is None


def test_a_recurrence_that_needs_no_input_is_refused():
    nodes = """
        component-node name=a component=mix input=Append(IfDefined(input), IfDefined(Offset(a, -1)))
        output-node name=output input=a
    """
    with pytest.raises(ConfigError, match="a recurrence that never reaches the end of its input runs through 'a'"):
        network_of(nodes)


def test_derivatives_pass_only_between_frames_within_the_deriv_times():
    nodes = """
        component-node name=a component=f input=input
        output-node name=output input=Offset(a, -1)
    """
    plan = plan_of(nodes, supplied=range(-1, 4), asked=range(5), deriv_times=(1, 3))
    assert steps(plan) == [("a", [-1, 0, 1, 2, 3], [-1, 0, 1, 2, 3])]
    assert plan.nodes["a"].whole.with_derivative == range(2, 5)  # frames 1 to 3
    (link,) = plan.nodes["output"].whole.blocks[0].backward_links
    assert link.positions.tolist() == [-1, -1, 2, 3, -1]  # from frames 2 and 3 to frames 1 and 2


def test_a_stream_computes_only_new_frames_and_carries_those_that_will_be_read_again():
    nodes = """
        component-node name=a component=mix input=Append(Offset(input, -1), Offset(input, 1))
        component-node name=b component=mix input=Append(Offset(a, -1), a)
        output-node name=output input=b
    """
    plan = network_of(nodes).runner().stream_planner(subsampling=1).plan(position=1, count=2)
    assert {node: times(keys) for node, keys in plan.state.before.items()} == {"input": [0, 1], "a": [0]}
    assert times(plan.inputs["input"]) == [2, 3]
    assert steps(plan) == [("a", [1, 2], [1, 2]), ("b", [1, 2], [1, 2])]
    assert links(plan, "b") == [[("a (state in)", [0, -1]), ("a", [-1, 0])], [("a", [0, 1])]]
    assert {node: times(keys) for node, keys in plan.state.after.items()} == {"input": [2, 3], "a": [2]}
