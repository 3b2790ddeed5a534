"""List the devices that --device can name here, and say why the others cannot be used."""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags
from nnet.devices.choice import survey_devices


def main(argv: list[str]) -> None:
    Flags("nnet devices", __doc__).parse(argv)
    survey = survey_devices()
    for name, description in survey.usable.items():
        print(f"{name:<10}{description}")
    for name, reason in survey.unusable.items():
        print(f"{name:<10}not usable: {reason}")
