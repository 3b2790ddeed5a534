"""Each fault gives one line that names the place and the cause, and leaves the old output as it was."""

import re
import resource
import zipfile

import numpy as np
import pytest
from support import kaldi_jobs as jobs
from support.toy_training import write_table

INPUT = "input-node name=input dim=2\n"
TANH = INPUT + "component name=t type=TanhComponent dim=2\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with zipfile.ZipFile(jobs.STORED) as archive:
        archive.extractall(tmp_path, ["layers.raw", "layers.mdl", "ivector.raw", "feats.ark", "whole.ark"])
    monkeypatch.chdir(tmp_path)
    jobs.write_egs(tmp_path / "layers.raw")
    jobs.write_egs(tmp_path / "ivector.raw")
    for name, source in {"cut.raw": "layers.raw", "cut.ark": "feats.ark", "cut.egs": "layers.egs"}.items():
        (tmp_path / name).write_bytes((tmp_path / source).read_bytes()[:-300])
    model = (tmp_path / "layers.raw").read_bytes()
    at = model.index(b"FM ") + 4
    for name, size in {"huge.raw": 2**24, "negative.raw": -5}.items():
        (tmp_path / name).write_bytes(model[:at] + np.int32(size).tobytes() + model[at + 4 :])
    (tmp_path / "nan.raw").write_bytes(model[: at + 9] + np.float32("nan").tobytes() + model[at + 13 :])
    (tmp_path / "nan.ark").write_text("bad [ 0 0 nan 0 0 0 0 ]\n")
    write_table("narrow.ark", {"thin": np.zeros((3, 5))})
    (tmp_path / "empty").touch()
    (tmp_path / "out").write_text("old")
    return tmp_path


def assert_refused(log, complaint, folder):
    errors = [line for line in log.splitlines() if not line.startswith(("LOG", "WARNING"))]
    assert len(errors) == 1 and re.search(complaint, errors[0]), log
    assert (folder / "out").read_text() == "old" and not list(folder.glob("*out?*"))


FILES = {
    "copy absent.raw out": "absent.raw.*No such file",
    "copy empty out": "empty: .*empty",
    "copy cut.raw out": r"cut.raw.*byte \d+",
    "copy huge.raw out": r"huge.raw.*byte \d+",
    "copy negative.raw out": r"negative.raw.*-5",
    "copy nan.raw out": "nan.raw.*'wide'.*NaN|nan.raw.*NaN.*wide",
    "copy feats.ark out": "feats.ark.*archive",
    "copy . out": "directory",
    "am-copy layers.raw out": "layers.raw.*raw",
    "copy --binray=false layers.raw out": "did you mean.*binary",
    "copy --scale=big layers.raw out": "scale.*big",
    "copy --edits=remove-orphan layers.raw out": "did you mean 'remove-orphans'",
    "average layers.raw ivector.raw out": "ivector.raw.*cannot be added",
    "compute layers.raw ark:cut.ark ark:out": "cut.ark.*utt53",
    "compute layers.raw ark:nan.ark ark:out": "nan.ark.*'bad'.*NaN",
    "compute layers.raw ark:narrow.ark ark:out": "narrow.ark.*'thin'.* 5.* 7",
    "compute layers.raw ark:whole.ark ark:out": "whole.ark.*vector",
    "compute layers.raw ark:empty ark:out": "empty",
    "compute layers.raw ark:layers.raw ark:out": "layers.raw.*(model|network)",
    "compute layers.raw feats.ark ark:out": "ark:",
    "compute ivector.raw ark:feats.ark ark:out": "needs an i-vector",
    "compute --node=wdie layers.raw ark:feats.ark ark:out": "did you mean 'wide'",
    "compute layers.raw 'ark:cat feats.ark; exit 3 |' ark:out": "status 3",
    "compute layers.raw ark:feats.ark ark:/dev/full": "/dev/full.*No space",
    "compute layers.raw ark:feats.ark 'ark:| cat >/dev/null; exit 4'": "status 4",
    "train layers.raw ark:cut.egs out": "cut.egs.*'b'",
    "train layers.raw ark:ivector.egs out": "ivector.egs.*'ivector'",
    "train layers.raw ark:feats.ark out": "feats.ark",
    "train layers.raw ark:empty out": "empty",
    "train layers.raw": "layers.raw",
    "export cut.raw out": "cut.raw",
}


@pytest.mark.parametrize("job", FILES)
def test_bad_files_and_flags(job, folder, cli):
    assert_refused(cli(*jobs.arguments(job, ""), status=1).err, FILES[job], folder)


CONFIGS = {
    "bad:2.*did you mean 'TanhComponent'": INPUT + "component name=t type=TanComponent dim=2",
    "bad:2.*did you mean 'block-dim'": INPUT + "component name=t type=TanhComponent dim=2 blockdim=2",
    "did you mean 'input'": INPUT + "output-node name=output input=inptu",
    "'t'.* 4.* 2|'t'.* 2.* 4": TANH
    + "component-node name=t component=t input=Append(input, input)\noutput-node name=output input=t",
    "cycle|itself": TANH + "component-node name=t component=t input=Sum(input, t)\noutput-node name=output input=t",
    "bad:2.*limit of 100": INPUT + f"output-node name=output input={'Offset(' * 5000}input{', 1)' * 5000}",
    "bad:2.*100000": INPUT + "output-node name=output input=Offset(input, 2000000000)",
    "bad:1.*16777216": "input-node name=input dim=2000000000",
    "bad:1.*limit": "component name=a type=AffineComponent input-dim=1000000 output-dim=1000000",
}


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("complaint", CONFIGS)
def test_bad_configs_under_a_cap_on_memory_and_time(complaint, folder, program):
    (folder / "bad").write_text(CONFIGS[complaint])
    assert_refused(
        program("nnet-init", "bad", "out", check=False, text=True, preexec_fn=capped).stderr, complaint, folder
    )


def test_a_conf_as_windows_saves_it_in_a_folder_with_any_name(cli, tmp_path):
    (folder := tmp_path / "数据 $(x) 'a'").mkdir()
    (folder / "é f.txt").write_bytes("\ufeffключ\t[ 1 0 ]\r\n\r\nb [ 0 1 ]".encode())
    conf = "\ufeff--feats=ark:é f.txt\r\n\r\n\t--targets=ark:é f.txt  # the same\r\n"
    conf += "input\tname=input dim=2\r\noutput-layer name=output dim=2"
    (folder / "a.conf").write_bytes(conf.encode())
    assert "ключ: [1 0] -> class 0" in cli("train", folder / "a.conf", f"--out={folder}", "--print-predictions").out
