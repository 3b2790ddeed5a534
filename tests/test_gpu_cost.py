"""The cost model must have a price for every call that a GPU is given."""

import os
import subprocess
import sys

from conftest import ROOT


def test_a_chain_step_and_inference_are_priced(tmp_path):
    script, environment = ROOT / "egs/benchmark/gpu_cost/run.py", os.environ | {"NNET_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, script, "chain-large", "compute-cnn", "--precisions=bf16"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    heading, _, columns, *rows = done.stdout.splitlines()
    assert "predictions" in heading and len(rows) == 2
    for row in rows:
        figures = dict(zip(columns.split(), map(float, row.split()[2:]), strict=True))
        assert figures["elapsed"] > figures["busy"] > figures["cuBLAS"] > 0 and figures["GFLOP"] > 100
