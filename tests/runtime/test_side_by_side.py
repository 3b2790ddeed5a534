"""Batches that are replayed side by side give what one thread gives."""

import threading

import numpy as np
import pytest

import nnet
from nnet.devices.replay.routines import Replica

LAYERS = {
    "packed": "input dim=8 name=input\nrelu-layer name=a dim=24 input=Append(-1,0,1)",
    "chunks": "input dim=3 name=ivector\ninput dim=8 name=input\n"
    "relu-layer name=a dim=24 input=Append(-1,0,1,ReplaceIndex(ivector,t,0))",
    "recurrent": "input dim=8 name=input\nfast-lstm-layer name=a cell-dim=8 delay=-3",
}


def network_and_utterances(kind):
    network = nnet.Network.from_config(f"{LAYERS[kind]}\noutput-layer name=output dim=5 param-stddev=1", rng=0)
    rng = np.random.default_rng(0)
    feats = [rng.standard_normal((length, 8)) for length in rng.integers(1, 2000, 150)]
    ivectors = [rng.standard_normal((len(each), 3)) if kind == "chunks" else None for each in feats]
    return network, list(zip(map(str, range(len(feats))), feats, ivectors))


@pytest.mark.parametrize("kind", LAYERS)
def test_threads_change_neither_a_bit_nor_the_order(kind, monkeypatch):
    network, utterances = network_and_utterances(kind)
    options = {"acoustic_scale": 0.5, "online_ivector_period": int(kind == "chunks")}
    replayed_in, replay, results = set(), Replica.replay, []
    monkeypatch.setattr(Replica, "replay", lambda *given: replayed_in.add(threading.get_ident()) or replay(*given))
    for threads in (1, 3):
        assert not replayed_in
        monkeypatch.setattr(network.device, "threads", threads)
        results.append([(key, rows.tobytes()) for key, rows in nnet.compute_all(network, utterances, **options)])
    assert replayed_in and threading.get_ident() not in replayed_in
    assert results[0] == results[1]


def test_a_bad_utterance_ends_the_job_after_those_before_it_and_leaves_no_thread(monkeypatch):
    network, utterances = network_and_utterances("packed")
    monkeypatch.setattr(network.device, "threads", 2)
    keys = []
    with pytest.raises(nnet.ConfigError, match="key 'bad'"):
        for key, _ in nnet.compute_all(network, [*utterances, ("bad", np.zeros((5, 2)))]):
            keys.append(key)
    assert keys == [key for key, *_ in utterances]
    for thread in (each for each in threading.enumerate() if each.name.startswith("nnet-batch")):
        thread.join(60)
        assert not thread.is_alive()
