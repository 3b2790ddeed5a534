"""Values in a conf or a --config file, as people write them."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.cli.parsing.conf import read_conf
from nnet.cli.parsing.flags import Flags, to_input, to_path, to_table
from nnet.cli.parsing.imports import imported_name
from nnet.errors import ConfigError
from nnet.formats.text.settings import settings_in_line


def flags():
    made = Flags("nnet-demo", None)
    made.option("out", None, "", to_path)
    made.option("model", "", "", to_input)
    made.option("feats", "", "", to_table)
    made.option("edits", "", "")
    made.option("num-epochs", 1, "")
    made.option("shuffle", False, "")
    return made


@pytest.fixture(params=["conf", "--config"])
def read(request, tmp_path, monkeypatch):
    """Gives the options that some text sets. The file is in the working directory, so paths stay as they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.delenv("UNSET", raising=False)

    def read_text(text):
        Path("c").write_bytes(text.encode())
        if request.param == "conf":
            args = flags().parse([], [setting._replace(folder=None) for setting in read_conf("c")[0]])
        else:
            args = flags().parse(["--config=c"])
        return {name: str(getattr(args, name.replace("-", "_"))) for name in args.given - {"config"}}

    return read_text


CMVN = "ark:apply-cmvn --norm-vars=true --utt2spk=ark:u scp:c scp:f ark:- |"
MEANINGS = {
    "--out=exp/run#2": {"out": "exp/run#2"},
    "--out=exp/run#2  # the second": {"out": "exp/run#2"},
    "--out=run#b --shuffle": {"out": "run#b", "shuffle": "True"},
    "--feats=ark:take#2.ark": {"feats": "ark:take#2.ark"},
    "--out=~/exp": {"out": "/home/me/exp"},
    "--out=$HOME/exp": {"out": "/home/me/exp"},
    '--out="${HOME}/my run"': {"out": "/home/me/my run"},
    "--feats=scp:~/f.scp": {"feats": "scp:/home/me/f.scp"},
    "--feats=~/f.scp": {"feats": "scp:/home/me/f.scp"},
    "--model=~/final.mdl": {"model": "/home/me/final.mdl"},
    '--out="my run"': {"out": "my run"},
    "--out='my # run --2'# why": {"out": "my # run --2"},
    "--out=\u201cmy run\u201d": {"out": "my run"},
    '--out=exp/"my run"': {"out": "exp/my run"},
    "--out=my\\ run": {"out": "my run"},
    '--feats=ark:"my feats.ark"': {"feats": "ark:my feats.ark"},
    "--out=o --num-epochs=2": {"out": "o", "num-epochs": "2"},
    "--shuffle\t--out=o \\": {"shuffle": "True", "out": "o"},
    '--out="a --b" --num-epochs="2"': {"out": "a --b", "num-epochs": "2"},
    '--edits="a b=c; d"': {"edits": "a b=c; d"},
    f'--feats="{CMVN}" --shuffle': {"feats": CMVN, "shuffle": "True"},
    f"--shuffle --feats={CMVN}": {"feats": CMVN, "shuffle": "True"},
    f"--feats={CMVN} --shuffle": {"feats": CMVN, "shuffle": "True"},
    '--model=grep -v " # " m |': {"model": 'grep -v " # " m |'},
    "--out=o\r--num-epochs=2\r": {"out": "o", "num-epochs": "2"},
    # These have always meant this.
    "--edits=a b=c; d": {"edits": "a b=c; d"},
    "--edits=a name='b' # it's c": {"edits": "a name='b'"},
    "--out=my run # why": {"out": "my run"},
    "--out=o# why": {"out": "o"},
    "--out=bob's # it's his": {"out": "bob's"},
    "--out = o": {"out": "o"},
    "--num-epochs=2#was 3": {"num-epochs": "2"},
    "--num-epochs=2#was --num-epochs=3": {"num-epochs": "2"},
    "--edits=a#--shuffle --mistake\r--out=o": {"edits": "a", "out": "o"},
    "--feats=ark:-#piped": {"feats": "ark:-"},
    "--shuffle#always": {"shuffle": "True"},
    "--out=o # --num-epochs=2": {"out": "o"},
    f"--feats={CMVN}#normalised": {"feats": CMVN},
    f"--feats={CMVN} # normalised": {"feats": CMVN},
    "--model=nnet3-am-copy --raw=true $dir/m - |": {"model": "nnet3-am-copy --raw=true $dir/m - |"},
    '--model="my cat" "m" |': {"model": '"my cat" "m" |'},
}


@pytest.mark.parametrize("text", MEANINGS)
def test_what_a_line_means(text, read):
    assert read(text) == MEANINGS[text]


FAULTS = {
    '--out="my run': "the value of --out has no closing quote",
    '--out="my" run': "the value of --out goes on after its closing quote",
    '--num-epochs="two"': "--num-epochs=two: expected an integer",
    "--num-epochs 2": "--num-epochs 2: expected '='",
    "--out=o --nun-epochs=2": "unknown option --nun-epochs; did you mean '--num-epochs'",
    "--out=$UNSET/exp": "--out=$UNSET/exp: the environment has no variable UNSET",
    "--out=o --feats=ark:cat f |": "--out=o --feats=ark:cat f |: expected a path, not a command",
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_is_told_with_its_file_and_line(text, read):
    with pytest.raises(ConfigError, match=re.escape(f"c:2: {FAULTS[text]}")):
        read(f"# first\r{text}\r")


def test_a_file_that_exists_is_taken_as_it_is_written(read):
    Path("$UNSET").mkdir()
    assert read("--out=$UNSET") == {"out": "$UNSET"}


def test_a_comment_may_touch_the_name_of_a_file_that_is_there(read):
    Path("f.scp").touch()
    assert read("--feats=f.scp#the training set\n--model=f.scp#old --shuffle") == {
        "feats": "scp:f.scp",
        "model": "f.scp",
    }
    Path("f.scp#2").touch()
    assert read("--feats=scp:f.scp#2") == {"feats": "scp:f.scp#2"}


def test_paths_are_relative_to_the_conf_unless_they_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "c").write_text("--out=~/exp\n--feats=ark:'f 1'\n\ninput name=input dim=2\n")
    settings, lines = read_conf(str(tmp_path / "c"))
    args = flags().parse(["--model=~/m"], settings)
    assert (args.out, args.feats, args.model) == (Path("/home/me/exp"), f"ark:{tmp_path}/f 1", "/home/me/m")
    assert [line.place for line in lines] == [f"{tmp_path}/c:4"]


@given(st.lists(st.text("ab #=|-'\\;:/", max_size=10), min_size=1, max_size=3))
def test_quotes_keep_any_value_whole(values):
    line = " ".join(f'--x="{value}"' for value in values) + ' # "why"'
    assert [setting.value for setting in settings_in_line(line, "c:1")] == values


@pytest.mark.parametrize("name", ["my_loss.py", "json.py", "loss.v2.py"])
def test_an_imported_file_defines_names_and_its_classes_pickle(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / name).write_text("class Margin:\n    size = 3\n")
    flags().parse([f"--import={tmp_path / name}"])
    assert pickle.loads(pickle.dumps(imported_name("Margin")())).size == 3
    assert sys.modules["json"].loads("1") == 1 and not (tmp_path / "__pycache__").exists()
    with pytest.raises(ConfigError, match="did you mean 'Margin'"):
        imported_name("margin")
    flags().parse([])
    with pytest.raises(ConfigError, match="--import=FILE"):
        imported_name("Margin")


def test_another_process_unpickles_an_imported_class(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "far_loss.py").write_text("class Margin:\n    size = 3\n")
    flags().parse([f"--import={tmp_path / 'far_loss.py'}"])
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).size)"
    data = pickle.dumps(imported_name("Margin")())
    assert subprocess.check_output([sys.executable, "-c", script], input=data, cwd=tmp_path) == b"3\n"
