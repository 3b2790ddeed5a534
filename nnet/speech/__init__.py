"""From sound to a network's output: audio, features, i-vectors and model folders. See docs/audio.md."""

from typing import TYPE_CHECKING

from nnet.speech.audio import Audio, Recording, read_audio
from nnet.speech.feature_options import FbankOptions, MfccOptions
from nnet.speech.features import Features
from nnet.speech.ivectors import Speaker
from nnet.speech.recordings import find_recordings

if TYPE_CHECKING:
    from nnet.speech.folder import ModelFolder, read_folder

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


def __getattr__(name: str) -> object:
    """Folders bring in the networks, which are slow to import, and which features alone do not need."""
    if name not in ("ModelFolder", "read_folder"):
        raise AttributeError(f"module 'nnet.speech' has no attribute {name!r}")
    from nnet.speech import folder

    return getattr(folder, name)
