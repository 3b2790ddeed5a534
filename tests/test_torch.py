"""The PyTorch bridge."""

import copy
import io
import sys

import numpy as np
import pytest
from conftest import require

import nnet

torch = require("torch")

CONFIG = """
    input name=ivector dim=2
    input name=input dim=3
    relu-batchnorm-dropout-layer name=hidden input=Append(-1,0,1,ReplaceIndex(ivector,t,0)) dim=16 \
        dropout-proportion=0.1 dropout-per-dim=true
    output-layer name=output dim=4 param-stddev=0.3 include-log-softmax=false
    """


def make(device="cpu"):
    torch.manual_seed(0)
    network = nnet.Network.from_config(CONFIG, device, rng=0)
    return network, nnet.torch.Module(network), torch.randn(8, 20, 3), torch.randn(8, 2)


def test_pytorch_finds_the_gradients_right():
    _, module, x, ivector = make("reference")
    inputs = x[:2, :4].double().requires_grad_(), ivector[:2].double().requires_grad_()
    names = [name for name, _ in module.named_parameters()]
    assert names[0] == "hidden/affine/linear_params"

    def value(x, ivector):
        torch.manual_seed(1)
        return module(x, ivector).sin().sum()

    value(*inputs).backward()
    for tensor in (*inputs, *module.parameters()):
        direction, values = torch.randn_like(tensor), []
        with torch.no_grad():
            for step in (1e-6, -2e-6, 1e-6):
                tensor += step * direction
                values.append(value(*inputs).item())
        assert (tensor.grad * direction).sum().item() == pytest.approx((values[0] - values[1]) / 2e-6, rel=1e-5)


def test_it_trains_inside_a_pytorch_model_and_is_written_as_a_kaldi_file(tmp_path):
    network, module, x, ivector = make()
    head, labels = torch.nn.Linear(4, 2), (x[..., 0] > 0).long()
    optimizer = torch.optim.Adam([*module.parameters(), *head.parameters()], 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(module(x, ivector)).transpose(1, 2), labels).backward()
        optimizer.step()
    network.write(tmp_path / "final.raw")
    y = nnet.read(tmp_path / "final.raw").compute(x.numpy(), ivector.numpy())
    assert (head(torch.from_numpy(y)).argmax(-1) == labels).float().mean() > 0.95
    with torch.no_grad():
        np.testing.assert_allclose(module.eval()(x, ivector), y, atol=1e-4)


def test_changes_on_either_side_are_seen_by_the_other():
    network, module, x, ivector = make()
    module(x, ivector)
    before = network.compute(x.numpy(), ivector.numpy())
    with torch.no_grad():
        module.get_parameter("output/affine/linear_params").mul_(2)
    np.testing.assert_allclose(network.compute(x.numpy(), ivector.numpy()), 2 * before, atol=1e-5)
    network.scale(0)
    assert not any(parameter.any() for parameter in module.parameters())


def test_a_state_dict_and_a_copy_keep_the_statistics():
    _, module, x, ivector = make()
    module(x, ivector)
    y, file = module.eval()(x, ivector), io.BytesIO()
    torch.save({key: value.clone() for key, value in module.state_dict().items()}, file)
    fresh = nnet.torch.Module(nnet.Network.from_config(CONFIG, rng=1)).eval()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    twin = copy.deepcopy(module)
    assert torch.equal(fresh(x, ivector), y) and torch.equal(twin(x, ivector), y)
    twin.network.scale(0)
    assert not any(parameter.any() for parameter in twin.parameters()) and torch.equal(module(x, ivector), y)


def test_a_frozen_component_stays_frozen():
    network, _, x, ivector = make()
    network.edit("set-learning-rate-factor name=hidden* learning-rate-factor=0")
    module = nnet.torch.Module(network)
    module(x, ivector).sum().backward()
    assert [parameter.grad is not None for parameter in module.parameters()] == [False, False, True, True]


def test_losing_the_shared_memory_is_an_error():
    network, module, x, ivector = make()
    with pytest.raises(nnet.ConfigError, match="cannot be moved or cast"):
        nnet.torch.Module(network).double()(x, ivector)
    network.edit("convert-to-fixed-affine name=output*")
    with pytest.raises(nnet.ConfigError, match="an edited network needs a new one"):
        module(x, ivector)


@pytest.mark.parametrize("node", ["output", "hidden.relu"])
def test_a_layer_added_later_is_not_left_untrained(node):
    network, _, x, ivector = make()
    module = nnet.torch.Module(network, node=node)
    network.edit("set-dropout-proportion name=* proportion=0.2")
    module(x, ivector)
    network.add_config("""
        component name=new type=AffineComponent input-dim=16 output-dim=2
        component-node name=new component=new input=hidden.relu
        output-node name=output input=new
        """)
    with pytest.raises(nnet.ConfigError, match="an edited network needs a new one"):
        module(x, ivector)


def test_weight_decay_leaves_a_branch_that_is_not_computed():
    _, _, x, ivector = make()
    network = nnet.Network.from_config(CONFIG + "output-layer name=other input=hidden dim=2 param-stddev=1", rng=0)
    module, before = nnet.torch.Module(network), network.weights()
    module(x, ivector).sum().backward()
    torch.optim.AdamW(module.parameters(), weight_decay=0.5).step()
    np.testing.assert_equal(network.weights()["other.affine"], before["other.affine"])
    assert (network.weights()["output.affine"]["linear_params"] != before["output.affine"]["linear_params"]).all()


def test_a_retained_graph_passes_gradcheck():
    _, module, x, ivector = make("reference")
    module(x, ivector)
    assert torch.autograd.gradcheck(module.eval(), (x[0, :2].double().requires_grad_(), ivector[0].double()))


def test_a_state_dict_has_the_statistics_inside_a_composite():
    config = """
        input-node name=input dim=3
        component name=c type=CompositeComponent num-components=1 component1='type=BatchNormComponent dim=3'
        component-node name=c component=c input=input
        output-node name=output input=c
    """
    used, fresh = (nnet.torch.Module(nnet.Network.from_config(config)) for _ in range(2))
    used.network.components["c"].children[0].forward(np.eye(3))
    fresh.load_state_dict(used.state_dict())
    assert fresh.network.components["c"].children[0].count == 3


def statistics_of(network):
    norm = network.components["hidden.batchnorm"]
    return np.r_[norm.count, norm.stats_mean.numpy()[0], norm.stats_var.numpy()[0]]


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_has_the_statistics(use_buffers, tmp_path):
    network, module, x, ivector = make()
    averaged, seen = torch.optim.swa_utils.AveragedModel(module, use_buffers=use_buffers), []
    for shift in (0, 3, 6):
        if shift == 3:
            network.forward(x.numpy() + shift, ivector.numpy())  # behind the module's back
        else:
            module(x + shift, ivector)
        averaged.update_parameters(module)
        seen.append(statistics_of(network))
    averaged.module.network.write(tmp_path / "averaged.raw")
    written = nnet.read(tmp_path / "averaged.raw")
    np.testing.assert_allclose(statistics_of(written), np.mean(seen, axis=0) if use_buffers else seen[-1], rtol=1e-5)
    y = averaged.eval()(x, ivector).detach()
    np.testing.assert_allclose(y, written.compute(x.numpy(), ivector.numpy()), atol=1e-4)


TWO_BRANCHES = """
    input name=input dim=3
    relu-batchnorm-layer name=first dim=6
    relu-batchnorm-layer name=hidden dim=6
    output-layer name=output dim=4 param-stddev=0.3
    relu-batchnorm-layer name=branch input=hidden dim=6
    output-layer name=output-xent dim=4 param-stddev=0.3
    """


def test_update_bn_weighs_batches_alike_and_leaves_frozen_and_unused_layers():
    torch.manual_seed(0)
    network, batches = nnet.Network.from_config(TWO_BRANCHES, rng=0), [torch.randn(4, 9, 3) + i for i in range(3)]
    network.forward(batches[0].numpy() - 5, node="output-xent")
    network.edit("set-learning-rate-factor name=first* learning-rate-factor=0")
    others = [network.components[name] for name in ("first.batchnorm", "branch.batchnorm")]
    before, inputs = [each.to_bytes() for each in others], network.compute(np.vstack(batches), node="hidden.relu")
    torch.optim.swa_utils.update_bn(batches, nnet.torch.Module(network))
    wanted = np.r_[108, inputs.mean(axis=(0, 1)), inputs.var(axis=(0, 1))]
    np.testing.assert_allclose(statistics_of(network), wanted, rtol=1e-4, atol=1e-6)
    assert [each.to_bytes() for each in others] == before


def test_a_batch_norm_in_eval_mode_keeps_its_statistics():
    network, module, x, ivector = make()
    module(x, ivector)
    before = statistics_of(network)
    module.statistics.eval()
    module(x + 1, ivector)
    np.testing.assert_array_equal(statistics_of(network), before)


@pytest.mark.skipif(sys.platform == "win32", reason="its loopback interface has no fixed name")
@pytest.mark.parametrize("node", ["output", "output-xent"])
def test_distributed_data_parallel_trains_beside_an_unused_branch(node, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    network = nnet.Network.from_config(TWO_BRANCHES, rng=0)
    before = network.weights()["hidden.affine"]["linear_params"]
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        model = torch.nn.parallel.DistributedDataParallel(nnet.torch.Module(network, node=node))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for seed in range(3):
            torch.manual_seed(seed)
            optimizer.zero_grad()
            model(torch.randn(4, 9, 3))[..., 0].sum().backward()
            optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert (network.weights()["hidden.affine"]["linear_params"] != before).any()
    assert statistics_of(network)[0] == pytest.approx(36 * (0.8 + 0.8**2 + 0.8**3))


def test_a_loss_may_train_the_layers_after_the_node_by_itself():
    module = nnet.torch.Module(nnet.Network.from_config(TWO_BRANCHES, rng=0), node="hidden.batchnorm")
    weights, bias = (module.get_parameter(f"output/affine/{name}_params") for name in ("linear", "bias"))
    torch.manual_seed(0)
    (module(torch.randn(4, 9, 3)) @ weights.T).square().sum().backward()
    assert weights.grad.any() and bias.grad is None
