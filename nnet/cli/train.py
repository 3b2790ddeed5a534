"""nnet-train has two forms:

nnet-train [options] <conf>                            trains from tables, as the conf says
nnet-train [options] <model-in> <egs> <model-out>      makes one pass over Kaldi's egs, as nnet3-train does
"""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module

from nnet.cli.flags import split


def _run(form: str, argv: list[str]) -> int | None:
    status: int | None = import_module(f"nnet.cli.train_{form}").main(argv)
    return status


def main(argv: list[str]) -> int | None:
    settings, arguments = split(argv)
    if not any(setting.name == "help" for setting in settings):
        return _run("egs" if len(arguments) == 3 else "conf", argv)
    print(__doc__, end="")
    for form in ("conf", "egs"):
        print()
        with suppress(SystemExit):
            _run(form, ["--help"])
    return 0
