"""A table that is open when a process forks, as it is under a data loader's workers."""

import os

import numpy as np
import pytest

import nnet
from nnet.formats.io.stream import Reader


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("table", ["ark:{}/a.ark", "scp:{}/a.scp"])
def test_a_childs_reads_do_not_move_its_parent(table, tmp_path, monkeypatch):
    with nnet.TableWriter(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp", "matrix") as writer:
        for number in range(300):
            writer[f"{number:03}"] = np.full((10, 25), number)
    with nnet.RandomAccessTable(table.format(tmp_path)) as matrices:
        assert (matrices["000"] == 0).all()
        wait_end, go_end = os.pipe()
        child = os.fork()
        if not child:
            try:
                os.close(go_end)
                os.read(wait_end, 1)
                os._exit(int(matrices["100"][0, 0]))
            finally:
                os._exit(1)
        make_reader = Reader.__init__

        def after_the_child_has_read(*arguments, **keywords):
            """It comes between the parent's seek and its read."""
            monkeypatch.undo()
            os.close(go_end)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 100
            make_reader(*arguments, **keywords)

        monkeypatch.setattr(Reader, "__init__", after_the_child_has_read)
        assert (matrices["200"] == 200).all()
    os.close(wait_end)
