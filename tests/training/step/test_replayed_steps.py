"""A replayed training step leaves the model exactly as a plain one does."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import nnet
from nnet.components import Component, UpdatableComponent, component_types
from nnet.components.catalog import BUILT_IN
from nnet.components.fields import VECTOR, parameter
from nnet.devices import kernel, sigmoid, uniform
from nnet.devices.replay import routines
from nnet.errors import TrainingError
from nnet.runtime.execution.profile import Profile
from nnet.training.step.stepper import Minibatch, StepOptions, Stepper

AROUND = """
input-node name=input dim=3
component name=a type=NaturalGradientAffineComponent input-dim=3 output-dim={0.input_dim} l2-regularize=0.01
component-node name=a component=a input=input
component-node name=x component=x input=a
component name=b type=AffineComponent input-dim={0.output_dim} output-dim=2 max-change=0.05
component-node name=b component=b input=x
output-node name=output input=b objective=quadratic
"""

DEEP = """
input name=input dim=3
relu-batchnorm-dropout-layer name=front input=Append(-1,0,1) dim=16 l2-regularize=0.01
tdnnf-layer name=block dim=16 bottleneck-dim=4 time-stride=1 dropout-proportion=0.1 l2-regularize=0.01
fast-lstmp-layer name=lstm cell-dim=8 recurrent-projection-dim=4 non-recurrent-projection-dim=4 delay=-1
output-layer name=output dim=2 include-log-softmax=false objective-type=quadratic
"""


def minibatch(network, rng, frames=6):
    left, right = network.context()
    inputs = rng.standard_normal((3, left + frames + right, 3))
    return Minibatch.from_arrays(inputs, rng.standard_normal((3, frames, 2)), left)


def trained(network, is_replayed, steps=18, before_step=lambda network, step: None, **options):
    """The model's bytes, each step's scores, and how many updates were replayed. Plain steps are also waited for."""
    network, rng = network.copy(), np.random.default_rng(0)
    stepper, scores = Stepper(network, StepOptions(max_param_change=0.1, **options), rng=1), []
    if not is_replayed:
        stepper._key = lambda sections: None
    for step in range(steps):
        for component in network.updatable().values():
            component.set_learning_rate(0.01 * 0.95**step)
        before_step(network, step)
        scores += stepper.submit(minibatch(network, rng))
        if not is_replayed:
            scores += stepper.drain()
    scores += stepper.drain()
    assert len(scores) == steps
    return [each.to_bytes() for each in network.components.values()], scores, stepper.limited, stepper.replays.replays


def check(network, **options):
    *want, none = trained(network, False, **options)
    *got, replays = trained(network, True, **options)
    assert got == want
    assert none == 0
    return replays


def around(component):
    return nnet.Network.from_config(AROUND.format(component), rng=0, components={"x": component})


def vary_dropout(network, step):
    for component in network.components.values():
        if "dropout_proportion" in vars(component):
            component.dropout_proportion = 0.0 if step in (8, 9) else 0.02 * (step + 1)


@pytest.mark.parametrize(
    "name",
    sorted(set(BUILT_IN) - {"DistributeComponent", "StatisticsExtractionComponent", "StatisticsPoolingComponent"}),
)
@pytest.mark.parametrize("seed", [0, 1])
def test_each_component(name, seed):
    kind, rng = component_types()[name], np.random.default_rng(seed)
    config = kind.random_config(rng)
    if "self_repair_scale" in {field.name for field in kind.fields} or "self_repair_scale" in config:
        config["self_repair_scale"] = 0.05
    if seed and "test_mode" in config:
        config["test_mode"] = False
    component = kind(rng=rng, **config, device="reference")
    network = nnet.Network.from_config(AROUND.format(component), "reference", 0, components={"x": component})
    replays = check(network, steps=14, momentum=0.5 * seed, before_step=vary_dropout if seed else lambda *_: None)
    assert replays or name == "CompositeComponent"  # one that takes its rows in pieces updates its estimates for each


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.5},
        {"backstitch_training_scale": 0.3, "backstitch_training_interval": 2},
        {"optimizer": "adam"},
        {"optimizer": "sgd", "momentum": 0.5, "nesterov": True},
    ],
    ids=["momentum", "backstitch", "adam", "sgd"],
)
def test_a_deep_network(options):
    assert check(nnet.Network.from_config(DEEP, rng=0), before_step=vary_dropout, **options) >= 6


def test_replay_begins_with_the_third_step_and_goes_on_when_the_estimates_slow_down():
    """Step 0 shows the shape, step 1 is recorded, and so is step 11, the first that updates no estimate."""
    assert check(nnet.Network.from_config(DEEP.replace("fast-lstmp", "# fast-lstmp"), rng=0), steps=16) == 13


def test_shapes_that_alternate_are_not_compiled_again_and_again(monkeypatch):
    monkeypatch.setattr(routines, "_SMALL_WORKSPACE", 0)
    network, rng = around(component_types()["TanhComponent"](dim=4)), np.random.default_rng(0)
    stepper = Stepper(network, StepOptions(optimizer="sgd"), rng=0)
    for frames in [30, 29, 28] * 3:
        stepper.submit(minibatch(network, rng, frames))
    with patch.object(network.device, "compile", wraps=network.device.compile) as compile_section:
        for new in range(20, 25):
            for frames in (new, 30, 29, 28):
                stepper.submit(minibatch(network, rng, frames))
    assert (stepper.replays.replays, compile_section.call_count) == (3 + 15, 0)


def test_on_each_device(device):
    assert check(nnet.Network.from_config(DEEP.replace("fast-lstmp", "# fast-lstmp"), device, 0), steps=6) >= 2


@pytest.mark.parametrize(
    "change",
    [
        lambda components: setattr(components["block.batchnorm"], "test_mode", True),
        lambda components: setattr(components["block.affine"], "max_change", 0.001),
        lambda components: setattr(components["block.affine"], "learning_rate", 0.0),
        lambda components: components["block.relu"].zero_stats(),
        lambda components: components["block.affine"].linear_params.set(np.ones((16, 8))),
        lambda components: np.asarray(components["block.affine"].linear_params, copy=False).fill(0.5),
    ],
)
def test_a_change_between_steps_takes_effect(change):
    def before_step(network, step):
        if step == 6:
            change(network.components)

    assert check(nnet.Network.from_config(DEEP, rng=0), steps=9, before_step=before_step)


def test_a_users_function_is_replayed_but_not_a_users_python():
    calls = []

    class Swish(UpdatableComponent, registered=False):
        slope = parameter("Slope", VECTOR, initial=1.0)

        @kernel
        def function(x, slope):
            return x * sigmoid(slope * x)

    class Counted(Swish, registered=False):
        def store_stats(self, x, y, call):
            calls.append(x.rows)

    class Scheduled(Component, registered=False):
        @property
        def slope(self):
            return len(calls)

        @kernel
        def function(x, slope):
            return x * slope

    class Renamed(component_types()["RectifiedLinearComponent"], registered=False):
        pass

    class Softsign(Renamed, registered=False):
        @kernel
        def function(x):
            return x / (1 + abs(x))

    assert check(around(Softsign(dim=4)), steps=6)
    assert check(around(Renamed(dim=4)), steps=6)
    assert check(around(Swish(dim=4)), steps=6)
    assert not check(around(Counted(dim=4)), steps=6)
    assert len(calls) == 12
    assert not check(around(Scheduled(dim=4)), steps=6)


@kernel
def add_noise(x, seed):
    return x + uniform(seed)


def with_noise(self, x, y, call):
    self.seeds.append(call.seed())
    add_noise(x, self.seeds[-1], out=y)


def with_noisy_mask(self, rows, call):
    self.seeds.append(seed := call.seed())
    return lambda source, out: add_noise(source, seed, out=out)


@pytest.mark.parametrize("members", [{"propagate": with_noise}, {"_draw_mask": with_noisy_mask}, {}])
def test_a_users_subclass_draws_new_noise_at_every_step(members):
    """Whether it replaces a method of the contract or a helper of its parent, or has one patched in later."""
    kind = type("Noisy", (component_types()["DropoutComponent"],), members | {"seeds": []}, registered=False)
    network, rng = around(kind(dim=4, dropout_proportion=0.5)), np.random.default_rng(0)
    if not members:
        network.components["x"].propagate = partial(with_noise, network.components["x"])
    stepper = Stepper(network, rng=0)
    for _ in range(10):
        stepper.step(minibatch(network, rng))
    assert len(set(kind.seeds)) == 10


@pytest.mark.parametrize("optimizer", ["kaldi", "sgd", "adam"])
def test_a_replayed_step_that_diverges_is_named_by_the_next_and_leaves_the_weights_alone(optimizer):
    network, rng = around(component_types()["TanhComponent"](dim=4)), np.random.default_rng(0)
    stepper = Stepper(network, StepOptions(optimizer=optimizer), rng=0)
    for _ in range(6):
        stepper.step(minibatch(network, rng))
    before, replays = [each.vectorize() for each in network.updatable().values()], stepper.replays.replays
    stepper.submit(replace(Minibatch.from_arrays(np.ones((3, 6, 3)), np.full((3, 6, 2), 1e30)), place="bad"))
    assert stepper.replays.replays == replays + 1
    with pytest.raises(TrainingError, match=r"^bad: step 6: NaN or infinity"):
        stepper.submit(replace(minibatch(network, rng), place="good"))
    for component, weights in zip(network.updatable().values(), before):
        np.testing.assert_array_equal(component.vectorize(), weights)


def test_a_component_that_is_replaced_in_mid_run_is_an_error():
    def add_another(network, step):
        if step == 1:
            network.add_config("component name=b type=AffineComponent input-dim=4 output-dim=2")

    with pytest.raises(TrainingError, match="'b' was replaced"):
        trained(around(component_types()["TanhComponent"](dim=4)), True, before_step=add_another)


def test_the_profile_says_what_prevents_replay():
    class Counted(component_types()["TanhComponent"], registered=False):
        def store_stats(self, x, y, call):
            pass

    network, rng = around(Counted(dim=4)), np.random.default_rng(0)
    network.profile, stepper = Profile(network), Stepper(network)
    for frames in (4, 5, 4):
        stepper.step(minibatch(network, rng, frames))
    report = network.profile.report()
    for words in ("(planning)", "(update)", "3 passes had 2 shapes", "the Python of 'x'"):
        assert words in report
