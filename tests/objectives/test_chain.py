"""The chain objective against sums over every path, finite differences and the float64 reference."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chain_cases import PDFS, USUAL, judge, random_case, random_graph, transcript
from support.devices.gpus import open_gpu

from nnet.devices import get_device
from nnet.devices.gpu.counting import CountingDevice
from nnet.devices.replay.routines import Replays
from nnet.errors import ConfigError
from nnet.indexes import frames
from nnet.objectives.base import Supervision, staged
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph, denominator

REFERENCE = get_device("reference")


def paths(fst, state, length, jumps=None):
    """(pdfs, probability, last state) of each path. `jumps[j]` is the chance of a jump to j after any arc."""
    if not length:
        yield (), 1.0, state
        return
    for arc in range(fst.first_arc[state], fst.first_arc[state + 1]):
        landings = [(fst.nextstate[arc], 1.0), *enumerate([] if jumps is None else jumps)]
        for landing, chance in landings:
            for pdfs, probability, last in paths(fst, landing, length - 1, jumps):
                yield (fst.ilabel[arc] - 1, *pdfs), math.exp(-fst.weight[arc]) * chance * probability, last


def summed(weighted_paths, y):
    """The log of the total probability, and each frame's posteriors."""
    posteriors = np.zeros(y.shape)
    for pdfs, probability in weighted_paths:
        posteriors[range(len(y)), pdfs] += probability * math.exp(y[range(len(y)), pdfs].sum())
    return math.log(posteriors[0].sum()), posteriors / posteriors[0].sum()


def check_against_every_path(device):
    rng, lengths, weight = np.random.default_rng(0), [3, 1, 2], 0.8
    den_fst, acceptors = random_graph(rng, 3, 2), [random_graph(rng, states, 3) for states in (2, 4, 3)]
    graph, leak = DenominatorGraph(den_fst, PDFS), USUAL.leaky_hmm_coefficient
    y, xent = rng.normal(0, 2, (2, 3, 3, PDFS))
    deriv_weights = rng.uniform(0, 1, (3, 3))
    want = {"output": 0, "output-xent": 0, "output l2": 0, "output failures": 0}
    want_dy, want_dxent = np.zeros(y.shape), np.zeros(y.shape)
    for n, (fst, length) in enumerate(zip(acceptors, lengths)):
        mine, row_weights = y[:length, n], weight * deriv_weights[:length, n, None]
        right = [(pdfs, p * math.exp(-fst.final[last])) for pdfs, p, last in paths(fst, fst.start, length)]
        every = [
            (pdfs, (1 + leak) * initial * p)
            for state, initial in enumerate(graph.initial_probs)
            for pdfs, p, _ in paths(den_fst, state, length, leak * graph.initial_probs)
        ]
        (num, num_posteriors), (den, den_posteriors) = summed(right, mine), summed(every, mine)
        want["output"] += weight * (num - den)
        want["output-xent"] += weight * (num_posteriors * xent[:length, n]).sum()
        want["output l2"] -= weight * 0.5 * USUAL.l2_regularize * (mine**2).sum()
        want_dy[:length, n] = row_weights * (num_posteriors - den_posteriors - USUAL.l2_regularize * mine)
        want_dxent[:length, n] = row_weights * USUAL.xent_regularize * num_posteriors
        y[length:, n] = xent[length:, n] = np.nan  # padding may hold anything

    target = ChainSupervision(acceptors, 3, PDFS, lengths, weight, deriv_weights)
    values, derivatives = judge(device, ChainObjective(graph, USUAL), target, y, xent)
    assert values == pytest.approx(want, rel=1e-5)
    np.testing.assert_allclose(derivatives["output"], want_dy, atol=2e-6)
    np.testing.assert_allclose(derivatives["output-xent"], want_dxent, atol=2e-6)
    assert judge(device, ChainObjective(graph, USUAL), target, y, xent, differentiate=False) == (values, {})
    assert target.total_weight == pytest.approx(6 * weight)


def test_it_is_the_sum_over_every_path(device):
    check_against_every_path(device)


def test_the_reference_is_the_sum_over_every_path():
    check_against_every_path(REFERENCE)


@pytest.fixture
def stand_in(monkeypatch):
    """It runs the GPU's form of each program, on OpenCL."""
    return open_gpu("stand-in", monkeypatch)


def test_the_form_for_a_gpu_is_the_sum_over_every_path(stand_in):
    check_against_every_path(stand_in)


def test_a_replay_serves_other_graphs_lengths_and_weights(stand_in):
    """The fifth minibatch's graphs outgrow their room, and the sixth's have more states than the recording's."""
    rng, options = np.random.default_rng(0), replace(USUAL, lwf_scale=0.3)
    objective, replays = ChainObjective(DenominatorGraph(random_graph(rng, 12, 40), PDFS), options), Replays(stand_in)
    for states, arcs in [(3, 5), (6, 2), (2, 9), (5, 20), (5, 900), (130, 5), (4, 4), (2, 3)]:
        y, old_posteriors = rng.normal(0, 2, (2, 4, 2, PDFS))
        acceptors, lengths = [random_graph(rng, states, arcs) for _ in range(2)], rng.integers(1, 5, 2)
        target = ChainSupervision(acceptors, 4, PDFS, lengths, rng.random(), rng.random((4, 2)), old_posteriors)
        dims = {"output": PDFS, "output-xent": PDFS}
        work = staged(objective, {"output": Supervision(frames(0, 4), 2, target)}, dims, stand_in)

        def section(inputs, work=work):
            terms, derivatives = work.run(inputs, inputs)
            return {f"{name} value": term.value for name, term in terms.items()} | derivatives

        with replays.run(work.key) as run:
            results = run.section(section, {**dict.fromkeys(dims, y.reshape(-1, PDFS)), **work.arrays})
            got = {name: matrix.numpy() for name, matrix in results.items()}
        values, derivatives = judge(stand_in, objective, target, y)
        assert {name: got[f"{name} value"].item() for name in work.weights} == values
        assert all(np.array_equal(got[name].ravel(), derivatives[name].ravel()) for name in dims)
        assert work.weights["output"] == target.total_weight
    assert replays.replays == 3


def test_a_subclass_is_called_and_not_staged():
    class Mine(ChainObjective):
        pass

    objective, target, _ = random_case(0, 4, 2)
    supervision = {"output": Supervision(frames(0, 4), 2, target)}
    dims = {"output": PDFS, "output-xent": PDFS}
    assert staged(objective, supervision, dims, CountingDevice())
    assert staged(Mine(objective.graph), supervision, dims, CountingDevice()) is None


def test_the_derivative_matches_finite_differences(device):
    objective, target, y = random_case(0, 6, 3)
    derivative = judge(device, objective, target, y)[1]["output"]
    for direction in 0.01 * np.random.default_rng(1).standard_normal((4, *y.shape)):
        ahead, behind = (judge(device, objective, target, y + sign * direction)[0] for sign in (1, -1))
        change = sum(ahead[name] - behind[name] for name in ("output", "output l2")) / 2
        assert change == pytest.approx((derivative * direction).sum(), abs=2e-5)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 30), st.sampled_from([1, 2, 8, 13, 40]), st.sampled_from([1, 100, 10**6]))
def test_devices_agree_with_the_reference_in_blocks_of_any_size(device, seed, length, sequences, block):
    case = random_case(seed, length, sequences)
    want_values, want = judge(REFERENCE, *case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(denominator, "_CPU_BLOCK", block)
        patch.setattr(denominator, "_GPU_BLOCK", block)
        values, derivatives = judge(device, *case)
    assert values == pytest.approx(want_values, rel=2e-5, abs=1e-4)
    for name, derivative in derivatives.items():
        np.testing.assert_allclose(derivative, want[name], atol=2e-5)


def test_a_long_transcript_that_the_model_disagrees_with(device):
    """The model wants the first pdf throughout, so the path that ends well is long e^-10000 behind the best."""
    rng, length = np.random.default_rng(0), 2000
    objective = ChainObjective(DenominatorGraph(random_graph(rng, 12, 40, PDFS), PDFS), USUAL)
    target = ChainSupervision([transcript([0, *rng.integers(1, PDFS, 400)])], length, PDFS)
    y = rng.normal(-15, 3, (length, 1, PDFS))
    y[:, :, 0] = 15
    (values, derivatives), (want_values, want) = (judge(each, objective, target, y) for each in (device, REFERENCE))
    assert want_values["output"] < -10000
    assert values == pytest.approx(want_values, rel=1e-4)
    np.testing.assert_allclose(derivatives["output"], want["output"], atol=5e-3)


@pytest.mark.parametrize("leak", [1e-5, 0.1])
def test_outputs_far_out_of_range_are_clipped_and_pulled_back(device, leak):
    options = ChainOptions(leaky_hmm_coefficient=leak, out_of_range_regularize=0.0)
    objective, target, y = random_case(0, 20, 9, options)
    y *= 10
    values, plain = judge(device, objective, target, y)
    assert values == pytest.approx(judge(REFERENCE, objective, target, y)[0], rel=1e-5)
    assert values["output failures"] == 0
    penalized = judge(device, ChainObjective(objective.graph, ChainOptions(leaky_hmm_coefficient=leak)), target, y)[1]
    live = target.live_rows()[: -target.sequences].reshape(20, 9, 1)
    np.testing.assert_allclose(penalized["output"] - plain["output"], -0.01 * live * (y - y.clip(-30, 30)), atol=1e-6)


@pytest.mark.parametrize("fault", ["too short", "NaN"])
def test_a_failed_minibatch_scores_minus_ten_and_teaches_nothing(device, fault):
    objective, _, y = random_case(0, 3, 2)
    target = ChainSupervision([transcript([1]), transcript([0, 1, 2, 3] if fault == "too short" else [0])], 3, PDFS)
    if fault == "NaN":
        y[1, 1, 0] = np.nan
    values, derivatives = judge(device, objective, target, y)
    assert values == {"output": -60, "output-xent": 0, "output l2": 0, "output failures": 1}
    assert not derivatives["output"].any() and not derivatives["output-xent"].any()


def test_each_output_has_its_own_terms():
    (objective, first, y1), (_, second, y2) = random_case(0, 4, 2, ChainOptions()), random_case(1, 6, 2)
    outputs = {name: REFERENCE.matrix(y.reshape(-1, PDFS)) for name, y in (("a", y1), ("b", y2))}
    supervision = {"a": Supervision(frames(0, 4), 2, first), "b": Supervision(frames(0, 6), 2, second)}
    terms, derivatives = objective(outputs, supervision)
    for name, target, y in (("a", first, y1), ("b", second, y2)):
        values, alone = judge(REFERENCE, objective, target, y)
        assert terms[name].value.item() == values["output"]
        assert np.array_equal(derivatives[name].numpy().ravel(), alone["output"].ravel())
    assert list(ChainObjective(objective.graph, USUAL).frames(supervision)) == ["a", "a-xent", "b", "b-xent"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [4]}, "from 1 to 3 frames"),
        ({"lengths": [1, 1]}, "1 graphs and 2 lengths"),
        ({"pdfs": 2}, "sequence 0 has the label 3, out of the range 1 to 2"),
        ({"deriv_weights": [1, 1]}, "have 2 numbers, but the supervision needs 3 x 1"),
        ({"acceptors": [transcript([-1])]}, "has the label 0"),
    ],
)
def test_wrong_supervision_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ChainSupervision(**{"acceptors": [transcript([2])], "frames": 3, "pdfs": PDFS} | arguments)
