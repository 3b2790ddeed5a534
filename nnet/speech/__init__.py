"""From sound to a network's output: audio, features, i-vectors and model folders. See docs/audio.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnet.speech.audio import Audio, Recording, read_audio
    from nnet.speech.feature_options import FbankOptions, MfccOptions
    from nnet.speech.features import Features
    from nnet.speech.folder import ModelFolder, read_folder
    from nnet.speech.ivectors import Speaker
    from nnet.speech.recordings import find_recordings
    from nnet.speech.streams import AudioStream, finish_all, push_all

__all__ = [
    "Audio",
    "AudioStream",
    "FbankOptions",
    "Features",
    "MfccOptions",
    "ModelFolder",
    "Recording",
    "Speaker",
    "find_recordings",
    "finish_all",
    "push_all",
    "read_audio",
    "read_folder",
]

# A module is imported when it is first used: a program that only lists the flags for audio needs none of these.
_MODULE_OF = {
    "Audio": "audio",
    "Recording": "audio",
    "read_audio": "audio",
    "FbankOptions": "feature_options",
    "MfccOptions": "feature_options",
    "Features": "features",
    "Speaker": "ivectors",
    "find_recordings": "recordings",
    "AudioStream": "streams",
    "finish_all": "streams",
    "push_all": "streams",
    "ModelFolder": "folder",
    "read_folder": "folder",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nnet.speech' has no attribute {name!r}")
    return getattr(import_module(f"nnet.speech.{_MODULE_OF[name]}"), name)
