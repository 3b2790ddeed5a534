"""A model folder passes `precision` on to its network."""

import numpy as np
import pytest

from nnet import ConfigError
from nnet.speech import read_folder

SAMPLES = np.random.default_rng(0).normal(0, 1000, 8000)


@pytest.mark.usefixtures("work")
def test_precision_of_a_folder():
    folder = read_folder("vosk", "reference", dither=0)
    exact = folder.compute(SAMPLES)
    assert np.abs(folder.compute(SAMPLES, precision="int8") - exact).max() < 0.1 * exact.std()
    for call in (folder.compute, folder.compute_all, lambda _, **options: folder.stream(**options)):
        with pytest.raises(ConfigError, match="precision must be"):
            call(SAMPLES, precision="int4")
