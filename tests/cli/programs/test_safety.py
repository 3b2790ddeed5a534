"""Under default settings, no file's contents or name is run, and nothing of the user's is replaced."""

import os
from pathlib import Path

import pytest
from support import toy_training as toy

import nnet
from nnet.tasks.models import average_models, copy_model, init_model
from nnet.tasks.tables import compute_table


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write(Path(), 6)
    Path("net.xconfig").write_text(toy.NETWORK)
    init_model("net.xconfig", "a.raw")
    Path("mark.py").write_text("open('MARK', 'w').close()")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "--import=mark.py",
        "--dither=0 --Allow_Pipes",
        "--config=other.conf",
        "--segments=touch MARK |",
        "--utt2spk='ark:touch MARK|'",
        "--write-utt2dur=ark,t:toy.conf",
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "features a.wav ark:o",
        "ivectors s ark:f ark:o",
        "compute . a.wav ark:o",
        "xvector-compute . a ark:o",
        "train toy.conf",
    ],
)
def test_a_file_of_feature_settings_grants_nothing(line, command, cli):
    Path("mfcc.conf").write_text(f"# downloaded\n{line}\n")
    before = contents()
    error = cli(*command.split(), "--config=mfcc.conf", status=1).err
    assert "mfcc.conf:2: " in error and ("can hold no commands" in error or "cannot name another" in error)
    assert contents() == before


def test_a_training_conf_may_import_and_so_may_the_config_of_a_program_without_features(cli):
    Path("toy.conf").write_text(f"--import=mark.py\n{toy.CONF}")
    cli("train", "toy.conf")
    Path("MARK").unlink()
    Path("flags").write_text("--import=again.py")
    Path("mark.py").rename("again.py")
    cli("info", "--config=flags", "a.raw")
    assert Path("MARK").exists()


@pytest.mark.skipif(os.name == "nt", reason="no file can have such a name")
@pytest.mark.parametrize(("pattern", "message"), [("egs.*", "table is empty"), ("scp:egs.*", "rename it")])
def test_what_a_wildcard_finds_is_a_file(pattern, message):
    Path("egs.1;touch MARK |").touch()
    with pytest.raises(nnet.FormatError, match=message):
        nnet.train(nnet.read("a.raw"), egs=pattern)
    assert not Path("MARK").exists()


@pytest.mark.parametrize(
    "command",
    [
        "compute a.raw ark:feats.ark ark:feats.ark",
        "compute a.raw scp:feats.scp ark:listed.ark",
        "compute a.raw scp:feats.scp ark,scp:new.ark,feats.scp",
        "compute a.raw ark:feats.ark ark:a.raw",
        "export a.raw a.raw",
        "init net.xconfig net.xconfig",
        "copy --nnet-config=net.xconfig a.raw net.xconfig",
        "copy --config=flags a.raw flags",
        "copy --import=empty.py a.raw empty.py",
        "average a.raw final.raw a.raw",
        "train a.raw ark:absent.egs a.raw",
        "train --model=final.raw --out=. toy.conf",
    ],
)
def test_no_output_replaces_an_input(command, cli):
    copy_model("a.raw", "final.raw")
    with nnet.TableWriter("ark,scp:listed.ark,feats.scp") as table:
        table["a"] = toy.data()[0]["utt000"]
    Path("flags").write_text("--binary=false")
    Path("empty.py").touch()
    before = contents()
    assert "this output is also an input" in cli(*command.split(), status=1).err
    assert {path: data for path, data in contents().items() if path in before} == before


def test_nor_does_it_in_python():
    before = contents()
    for call in (
        lambda: compute_table("a.raw", "ark:feats.ark", "ark:feats.ark"),
        lambda: average_models(["a.raw"], "a.raw"),
    ):
        with pytest.raises(nnet.ConfigError, match="also an input"):
            call()
    assert contents() == before


def test_a_model_may_be_edited_in_place(cli):
    cli("copy", "--scale=2", "a.raw", "wanted.raw")
    cli("copy", "--scale=2", "a.raw", "a.raw")
    assert Path("a.raw").read_bytes() == Path("wanted.raw").read_bytes()
    Path("more.xconfig").write_text("output-layer name=side input=narrow dim=3")
    cli("init", "a.raw", "more.xconfig", "a.raw")
    assert "side" in nnet.read("a.raw").output_dims


def test_a_script_that_trains_a_folders_model_into_that_folder_keeps_it():
    starts = []
    nnet.train(nnet.read("a.raw"), *toy.data(6), out="run", num_epochs=1)
    for _ in range(2):
        starts.append(Path("run/final.raw").read_bytes())
        nnet.train(nnet.read("run/final.raw"), *toy.data(6), out="run", num_epochs=1)
    assert [path.read_bytes() for path in sorted(Path("run").glob("start*"))] == starts


def test_a_second_run_is_refused_while_the_first_goes_on(program):
    def second_run(metrics):
        done = program("nnet-train", "toy.conf", "--out=run", "--restart", check=False, text=True)
        assert done.returncode == 1 and "run: another run is using this folder" in done.stderr

    nnet.train(nnet.read("a.raw"), *toy.data(6), out="run", num_epochs=1, callback=second_run)
    assert sorted(os.listdir("run")) == ["final.raw", "metrics.csv"]


def test_an_error_about_a_huge_value_is_short(cli):
    assert len(cli("copy", f"--scale={'9x' * 5000}", "a.raw", "b.raw", status=1).err) < 900


def test_an_scp_file_into_an_archive_cannot_be_written_through(cli):
    with nnet.TableWriter("ark,scp:listed.ark,feats.scp") as table:
        table["a"] = toy.data()[0]["utt000"]
    before = contents()
    error = cli("compute", "a.raw", "scp:feats.scp", "scp:feats.scp", status=1).err
    assert "listed.ark:2: cannot write into the middle of listed.ark" in error
    assert contents() == before


def test_an_earlier_runs_curve_does_not_stay_beside_the_new_model():
    Path("run").mkdir()
    Path("run/learning-curve.png").write_bytes(b"of another model")
    nnet.train(nnet.read("a.raw"), *toy.data(6), out="run", num_epochs=1)
    assert sorted(os.listdir("run")) == ["final.raw", "metrics.csv"]


def test_a_curve_that_cannot_be_written_is_refused_before_training():
    pytest.importorskip("matplotlib")
    Path("run/learning-curve.png").mkdir(parents=True)
    with pytest.raises(nnet.FormatError, match=r"learning-curve\.png: cannot write"):
        nnet.train(nnet.read("a.raw"), *toy.data(6), out="run", plot=True, callback=pytest.fail)


@pytest.mark.skipif(os.name == "nt", reason="it needs cat")
def test_a_file_that_a_command_names_is_an_input(cli):
    before = contents()
    for command in ("cat feats.ark |", "cat <'./feats.ark'|", "true scp:feats.ark; cat *s.ark |"):
        assert (
            "this output is also an input" in cli("compute", "a.raw", f"ark:{command}", "ark:feats.ark", status=1).err
        )
    assert contents() == before
    cli("copy", "--binary=false", "cat a.raw |", "a.raw")
    assert Path("a.raw").read_bytes().startswith(b"<Nnet3>")
