"""For tests that fine-tune the toy language's model."""

import csv
import shutil
from contextlib import contextmanager

import pytest
from support.toy_language import DATA

from nnet.finetuning.minibatches import UtteranceSource

MODEL = DATA / "model"
NEW_VOICE = 1.25
QUICK = {"num_epochs": 2, "score": False}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def with_graph(name, folder):
    shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns("graph"))
    shutil.copytree(DATA / name, folder / "graph")
    return folder


@contextmanager
def minibatches_made(most=None):
    """Gives the list of the training batches that are made in the block. One more than `most` interrupts the run."""
    made, make = [], UtteranceSource.minibatch

    def make_and_count(source, batch):
        if source._is_training:
            if len(made) == most:
                raise KeyboardInterrupt
            made.append(batch)
        return make(source, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UtteranceSource, "minibatch", make_and_count)
        yield made
