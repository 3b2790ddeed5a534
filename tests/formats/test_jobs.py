"""A job never replaces what it reads, and never shares its folder."""

import os
from pathlib import Path

import pytest

from nnet.errors import ConfigError
from nnet.formats.io.files import check_writable, open_output, read_text
from nnet.formats.io.jobs import allow_replacing, job, locked
from nnet.overlap import read_ahead


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_text("mine")


def write(name, text="new"):
    with open_output(name) as file:
        file.write(text.encode())


@pytest.mark.parametrize("name", ["in", "./in", "link", "hard", "here/in"])
def test_an_input_is_refused_as_an_output_by_any_name(name):
    os.symlink("in", "link")
    os.link("in", "hard")
    os.symlink(".", "here")
    with job():
        read_text("in")
        for attempt in (check_writable, write):
            with pytest.raises(ConfigError, match="this output is also an input"):
                attempt(name)
    assert Path("in").read_text() == "mine"
    write(name)  # the job has ended


def test_an_input_is_safe_though_another_thread_reads_it_after_the_output_was_opened():
    with pytest.raises(ConfigError, match="also an input"), job(), open_output("in"):
        assert list(read_ahead(read_text(name) for name in ["in"])) == ["mine"]
    assert os.listdir() == ["in"] and Path("in").read_text() == "mine"


def test_a_refusal_comes_as_the_input_is_opened_and_again_if_it_is_caught():
    with pytest.raises(ConfigError, match="also an input"), job(), open_output("in"):  # noqa: SIM117
        with pytest.raises(ConfigError, match="also an input"):
            read_text("in")
    assert Path("in").read_text() == "mine"


def test_two_outputs_cannot_have_one_name():
    with pytest.raises(ConfigError, match="two outputs have this name"), job(), open_output("out"):
        write("./out")
    assert os.listdir() == ["in"]


def test_a_job_may_replace_what_it_edits_in_place_or_wrote_itself():
    with job():
        with job():
            allow_replacing("in")
        write("in", read_text("in") + "!")
        write("own")
        write("own", read_text("own") + "!")
    assert (Path("in").read_text(), Path("own").read_text()) == ("mine!", "new!")


def test_a_file_that_has_the_inode_of_a_deleted_input_may_be_written():
    with job():
        read_text("in")
        os.rename("in", "other")  # as if the system had given the inode to a new file
        write("other")
    assert Path("other").read_text() == "new"


def test_a_folder_is_held_by_one_job_which_may_lock_it_again(tmp_path):
    with locked(tmp_path), job(), pytest.raises(ConfigError, match="another run is using"), locked(tmp_path):
        pass
    with job(), locked(tmp_path):
        with locked(Path()):
            pass
        assert len(os.listdir()) == 2
    assert os.listdir() == ["in"]
