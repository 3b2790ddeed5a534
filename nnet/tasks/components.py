"""The component driver, over many random components and every device."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Unpack

from nnet.components import Component, component_types
from nnet.devices import get_device
from nnet.devices.choice import survey_devices
from nnet.errors import ConfigError, suggest
from nnet.progress import track
from nnet.tasks.options import ComponentTestOptions
from nnet.testing import Failure, check_component

if TYPE_CHECKING:
    from nnet.keywords import ComponentTestKeywords


class FailedDraw(NamedTuple):
    type: str
    device: str
    draw: int  # counted from 0 for each type, so that a test of that type alone draws the same component
    failures: list[Failure]


@dataclass
class ComponentReport:
    failed: list[FailedDraw] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # for each device that was tested
    skipped: dict[str, str] = field(default_factory=dict)  # for each other device, the reason


def check_components(**options: Unpack[ComponentTestKeywords]) -> ComponentReport:
    """nnet-component-test: check random components of every type, or of one, on every usable device, or on one."""
    settings, report = ComponentTestOptions.from_keywords(options), ComponentReport()
    kinds = _kinds(settings.type)
    draws = [(kinds[number % len(kinds)], number // len(kinds)) for number in range(settings.num_components)]
    if settings.device:
        devices = [get_device(settings.device).name]
    else:
        survey = survey_devices()
        devices, report.skipped = list(survey.usable), survey.unusable
    for device in devices:
        start = time.perf_counter()
        for kind, draw in track(draws, device, "components", len(draws)):
            if failures := check_component(kind, device, settings.srand, draw):
                report.failed.append(FailedDraw(kind.__name__, device, draw, failures))
        report.seconds[device] = time.perf_counter() - start
    return report


def _kinds(name: str) -> list[type[Component]]:
    types = component_types()
    if not name:
        return list(types.values())
    if found := types.get(name) or types.get(f"{name}Component"):
        return [found]
    raise ConfigError(f"unknown component type '{name}'{suggest(name.removesuffix('Component') + 'Component', types)}")
