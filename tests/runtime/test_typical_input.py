"""The noise on which precisions are chosen has the statistics of the features that the network was trained on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnet import Network
from nnet.runtime.precision.typical_input import TypicalInput

MEAN, STDDEV = np.array([90, -20, 0, 0.5]), np.array([20, 10, 1, 0.3])  # as unlike one another as MFCCs are
FEATS = MEAN + STDDEV * np.random.default_rng(0).normal(size=(4000, 4))


def with_statistics(config, norm, source):
    """The network, with the statistics that `FEATS` give this batch-norm."""
    network = Network.from_config(config, "reference", rng=0)
    ivector = np.zeros(network.input_dims["ivector"]) if "ivector" in network.input_dims else None
    if "a.affine" in network.components:  # as an LDA would, it standardises the features
        weights = network.weights()["a.affine"]["linear_params"] / STDDEV
        network.set_weights({"a.affine": {"linear_params": weights, "bias_params": [-weights @ MEAN]}})
    x = FEATS if source == "input" else network.compute(FEATS, ivector, node=source)
    network.set_weights({norm: {"stats_mean": [x.mean(axis=0)], "stats_var": [x.var(axis=0)]}})
    return network


@pytest.mark.parametrize(
    ("layers", "norm", "source"),
    [
        (
            "batchnorm-component name=norm input=input\nlinear-component name=b dim=8 input=Append(norm, iv)",
            "norm",
            "input",
        ),
        ("relu-batchnorm-layer name=a dim=64 input=input", "a.batchnorm", "a.relu"),
    ],
    ids=["of the input", "after a layer"],
)
def test_a_batch_norm_gives_the_statistics_of_the_features(layers, norm, source):
    config = f"""
        input name=ivector dim=3
        input name=input dim=4
        no-op-component name=iv input=ReplaceIndex(ivector, t, 0)
        {layers}
        output name=output
    """
    feats, ivectors = TypicalInput(with_statistics(config, norm, source)).draw(200, 20)
    assert ivectors.shape == (200, 3)
    assert_allclose((feats.mean(axis=(0, 1)) - MEAN) / STDDEV, 0, atol=0.4)
    assert_allclose(feats.std(axis=(0, 1)), STDDEV, rtol=0.3)


@pytest.mark.parametrize("layer", ["relu-layer", "relu-batchnorm-layer"])
def test_without_statistics_it_is_standard(layer):
    network = Network.from_config(f"input name=input dim=4\n{layer} name=a dim=8\noutput name=output", "reference")
    feats, ivectors = TypicalInput(network).draw(200, 20)
    assert ivectors is None
    assert_allclose([feats.mean(), feats.std()], [0, 1], atol=0.1)


def test_the_network_stays_as_it_was():
    config = "input name=input dim=4\nrelu-batchnorm-layer name=a dim=8\noutput name=output"
    network = with_statistics(config, "a.batchnorm", "a.relu")
    before = network.compute(FEATS[:9])
    assert_array_equal(TypicalInput(network).draw(2, 3)[0], TypicalInput(network).draw(2, 3)[0])
    assert_array_equal(network.compute(FEATS[:9]), before)
