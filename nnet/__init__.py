"""Read, run, train and write Kaldi's nnet3 models. docs/python.md describes everything here."""

import lazy_loader

from nnet import launcher

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so a program loads only what it needs.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# The subpackages stay out of `from nnet import *`, because `nnet.torch` needs an extra.
__all__ = [name for name in _names if name not in ("components", "devices", "speech", "testing", "torch")]

launcher.end_job_on_uncaught_error()  # now, because a script may fail before it calls `train`


def __dir__() -> list[str]:
    return [name for name in _names if name != "torch"]  # `help(nnet)` imports every name that is listed
