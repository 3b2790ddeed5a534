"""From sound to a network's output: audio, features, i-vectors and model folders. See docs/audio.md."""

from nnet.speech.audio import Audio, Recording, read_audio
from nnet.speech.feature_options import FbankOptions, MfccOptions
from nnet.speech.features import Features
from nnet.speech.folder import ModelFolder, read_folder
from nnet.speech.ivectors import Speaker
from nnet.speech.recordings import find_recordings

__all__ = [
    "Audio",
    "FbankOptions",
    "Features",
    "MfccOptions",
    "ModelFolder",
    "Recording",
    "Speaker",
    "find_recordings",
    "read_audio",
    "read_folder",
]
