import numpy as np
from numpy.testing import assert_allclose

from nnet.components import BatchNormComponent


def test_columns_that_hardly_vary_about_a_large_mean_are_standardized(device):
    x = (100 + 0.1 * np.random.default_rng(0).standard_normal((64, 5))).astype(np.float32).astype(float)
    y, _ = BatchNormComponent(dim=5, device=device).forward(x)
    assert_allclose(y, (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 0.001), atol=1e-3)
