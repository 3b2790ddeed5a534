"""A damaged file in a model folder is named, and nothing in a folder can run a command."""

from pathlib import Path

import numpy as np
import pytest

import nnet
from nnet.formats.io.files import read_matrix, write_object
from nnet.speech import MfccOptions, find_recordings, read_folder
from nnet.speech.confs import read_options

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("error::RuntimeWarning")]

SAMPLES = 3000 * np.sin(np.arange(8000) ** 1.2)
LONG_NAME = "x" * 300
XVECTOR = "xvector/exp/xvector_nnet_1a"


def use(folder):
    model = read_folder(folder)
    return model.embed(SAMPLES, vad=False, whiten=True) if folder == "xvector" else model.inputs(SAMPLES)


@pytest.mark.parametrize(
    ("path", "line", "message"),
    [
        ("online/conf/online.conf", f"--mfcc-config=/{LONG_NAME}", f"online: .* lacks {LONG_NAME}"),
        ("online/conf/ivector_extractor.conf", f"--lda-matrix={LONG_NAME}", f"online: .* lacks {LONG_NAME}"),
        (
            "online/conf/ivector_extractor.conf",
            "--max-count=-1",
            "extractor.conf:8: --max-count=-1: expected at least 0",
        ),
        ("online/conf/mfcc.conf", "--window-type=ham", "mfcc.conf:6: --window-type=ham: expected one of"),
        ("online/conf/online_cmvn.conf", "--skip-dims=10", "online_cmvn.conf: --skip-dims=10: expected columns"),
        ("vosk/conf/model.conf", "--frame-subsampling-factor=0", "model.conf:3: --frame-subsampling-factor=0: exp"),
    ],
    ids=["long feature conf", "long matrix", "range", "choice", "columns", "subsampling"],
)
def test_a_bad_option_names_its_file(path, line, message):
    Path(path).write_text(Path(path).read_text() + line)
    with pytest.raises(nnet.NnetError, match=message):
        use(path.partition("/")[0])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("min_chunk_size", "0"),
        ("max_chunk_size", "-5"),
        ("xvectors_train/mean.vec", "[ 1 2 3 4 5 nan ]"),
        ("xvectors_train/transform.mat", "[ 1 2 3 4 5 1e300 ]"),
        ("extract.config", ""),
        ("extract.config", "component name=a type=FixedAffineComponent matrix='touch ran |'"),
    ],
)
def test_a_speaker_models_bad_file_is_named(name, text):
    Path(XVECTOR, name).write_text(text)
    with pytest.raises(nnet.NnetError, match=f"^{XVECTOR}/{name}"):
        use("xvector")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["final.mat", "global_cmvn.stats"])
@pytest.mark.parametrize("number", [1e30, 1e38, 1e300, np.nan])
def test_a_huge_number_in_an_extractors_matrix_is_blamed_on_it(name, number):
    path = f"online/ivector_extractor/{name}"
    matrix = read_matrix(path).astype(np.float64)
    matrix[0, 0] = number
    with write_object(path, binary=True) as writer:
        writer.write_matrix(matrix)
    with pytest.raises(nnet.FormatError, match=path):
        use("online")


def test_a_gmm_that_overflows_is_refused():
    path = Path("online/ivector_extractor/final.dubm")
    path.write_text("<DiagGMM> <WEIGHTS> [ 1 ] <MEANS_INVVARS> [ 1e30 ] <INV_VARS> [ 1 ] </DiagGMM>")
    with pytest.raises(nnet.FormatError, match=f"^{path}: .* not finite"):
        use("online")


def test_a_recording_with_too_long_a_name_is_named_with_its_line():
    Path("long.scp").write_text(f"a {LONG_NAME}.wav\n")
    with pytest.raises(nnet.FormatError, match=r"^long.scp: line 1: key 'a': x+\.wav: cannot read"):
        next(find_recordings("long.scp")).read()


def test_a_feature_conf_reads_as_a_config_file_does():
    Path("my.conf").write_text(
        "--num-ceps=10#was --num-ceps=11\n--Snip_Edges=0 --window-type='hamming' # 2\n--htk-compat#x\n--dither=0 \\\n"
    )
    expected = MfccOptions(num_ceps=10, snip_edges=False, window_type="hamming", htk_compat=True, dither=0)
    assert read_options(MfccOptions, Path("my.conf")) == expected


@pytest.mark.parametrize("line", ["--import=x.py", "--allow-pipes", "--write-utt2dur=ark:|touch ran", "--config=a|"])
def test_a_file_of_settings_grants_nothing(line, cli):
    Path("x.py").write_text("open('ran', 'w')")
    mfcc_conf = Path("vosk/conf/mfcc.conf")
    for conf in mfcc_conf, Path("extractor.conf"):
        conf.write_text(f"{conf.read_text()}{line}\n")
    assert "mfcc.conf:6" in cli("features", f"--config={mfcc_conf}", "audio", "ark:out", status=1).err
    assert "mfcc.conf:6" in cli("compute", "vosk", "audio", "ark:out", status=1).err
    log = cli("ivectors", "--config=extractor.conf", "spk2utt", "ark:feats.ark", "ark:out", status=1).err
    assert "extractor.conf:8" in log and not Path("ran").exists()
