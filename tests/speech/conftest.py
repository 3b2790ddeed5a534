import shutil

import pytest
from support.speech_cases import run_kaldi, unpack_stored, write_files


@pytest.fixture(scope="session")
def stored_speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    unpack_stored(folder)
    return folder


@pytest.fixture(scope="session")
def live_speech(tmp_path_factory, kaldi):
    folder = tmp_path_factory.mktemp("live")
    run_kaldi(folder)
    return folder


@pytest.fixture(params=["stored", "live"])
def results(request, monkeypatch):
    """The working directory holds the inputs and Kaldi's results. Tests only read it."""
    folder = request.getfixturevalue(f"{request.param}_speech")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def work(stored_speech, tmp_path, monkeypatch):
    """The working directory is a copy of the stored results, and has the same model in Vosk's two layouts."""
    shutil.copytree(stored_speech, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"vosk/conf/model.conf": "--beam=10\n--frame-subsampling-factor=3\n", "vosk/am/README": ""})
    for folder, model, conf in (("vosk", "vosk/am", "vosk/conf"), ("old-vosk", "old-vosk", "old-vosk")):
        shutil.copytree("online/ivector_extractor", f"{folder}/ivector")
        shutil.copy("online/conf/splice.conf", f"{folder}/ivector")
        shutil.copy("online/conf/online_cmvn.conf", f"{folder}/ivector")
        shutil.copy("online/final.mdl", model)
        shutil.copy("online/conf/mfcc.conf", conf)
    return tmp_path
