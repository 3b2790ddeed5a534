"""Whole jobs, each in this process. `.ci/platforms` runs them on Windows and on ARM too."""

import numpy as np
import pytest
from conftest import ROOT
from support.speech_cases import assert_tables_agree, unpack_stored

from nnet.devices import matmul
from nnet.devices.cpu import CpuDevice


def test_xor(cli, tmp_path):
    printed = cli("train", ROOT / "conf/xor.conf", f"--out={tmp_path}").out
    assert [float(line.split()[-1]) for line in printed.splitlines()] == pytest.approx([0, 1, 1, 0], abs=0.1)


def test_a_model_folder_on_audio_gives_kaldis_output(cli, tmp_path):
    unpack_stored(tmp_path)
    cli("compute", "--dither=0", tmp_path / "online", tmp_path / "audio", f"ark:{tmp_path / 'out'}")
    assert_tables_agree(tmp_path / "out", tmp_path / "out-alone.ark", 1e-3)


def product(device, a, b):
    result = device.empty(len(a), b.shape[1])
    matmul(result, device.matrix(a), device.matrix(b))
    return result.numpy()


def test_denormals_are_zero_in_our_kernels_and_nowhere_else():
    device, tiny = CpuDevice("cpu"), np.full((1, 1), 1e-42, np.float32)
    assert product(device, tiny, np.full((1, 1), 1e30)) == 0
    assert product(device, np.full((1, 1), 1e-21), np.full((1, 1), 1e-21)) == 0
    assert tiny * np.float32(1e30) == pytest.approx(1e-12, rel=0.01, abs=0)


def test_workers_share_products_whose_stack_frames_span_many_pages():
    """The transposed product copies its factors to the stack, which Windows grows only if each page is probed."""
    device = CpuDevice("cpu")
    device.threads = 3
    a, b = np.random.default_rng(0).standard_normal((2, 300, 120))
    gradient = device.empty(120, 120)
    matmul(gradient, device.matrix(a).T, device.matrix(b))
    np.testing.assert_allclose(gradient.numpy(), a.T @ b, atol=1e-3)
    np.testing.assert_allclose(product(device, a, b[:120]), a @ b[:120], atol=1e-3)
