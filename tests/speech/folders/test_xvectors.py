"""X-vector folders as Kaldi's recipes leave them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.speech_cases import assert_tables_agree

from nnet.speech.features.cmvn import subtract_sliding_mean
from nnet.speech.rows import keep_rows

NNET = "xvector/exp/xvector_nnet_1a"


@pytest.mark.parametrize("folder", ["xvector", NNET])
def test_sre16_keeps_the_mean_and_the_transform_apart(folder, work, cli):
    for name, place in (("transform.mat", "xvectors_sre_combined"), ("mean.vec", "xvectors_sre16_major")):
        Path("xvector/exp", place).mkdir()
        shutil.move(f"{NNET}/xvectors_train/{name}", f"xvector/exp/{place}")
    cli("xvector-compute", "--dither=0", "--whiten", folder, "audio", "ark:out")
    assert_tables_agree("out", "whitened.ark", 1e-3, "vector")


def test_no_chunk_is_longer_than_the_network_pools(work, cli):
    cli("xvector-compute", "--dither=0", "--chunk-size=-1", "xvector", "audio", "ark:out")
    assert_tables_agree("out", "xvectors.ark", 1e-3, "vector")
    log = cli("xvector-compute", "--chunk-size=401", "xvector", "audio", "ark:out", status=1).err
    assert "max_chunk_size is 400" in log


def test_a_folder_that_was_unpacked_or_moved(work, cli):
    Path("download").mkdir()
    shutil.move("xvector", "download")
    assert "did you mean download/xvector?" in cli("info", "download", status=1).err
    assert "vad.conf" not in cli("info", "download/xvector").err
    Path("download/xvector/conf/vad.conf").unlink()
    printed = cli("info", "download/xvector")
    assert "it lacks conf/vad.conf" in printed.err and "--vad-proportion-threshold=0.12" in printed.out


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 20))
def test_working_in_place_by_blocks_leaves_no_trace(num_frames, window, block):
    feats = np.random.default_rng(0).normal(size=(num_frames, 2))
    starts = [max(min(frame - window // 2, num_frames - window), 0) for frame in range(num_frames)]
    want = feats - [feats[start : start + window].mean(axis=0) for start in starts]
    kept = feats[:, 0] > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnet.speech.features.cmvn._BLOCK", block)
        patch.setattr("nnet.speech.rows._BLOCK", block)
        subtract_sliding_mean(feats, window)
        np.testing.assert_allclose(keep_rows(feats, kept), want[kept], atol=1e-12)
