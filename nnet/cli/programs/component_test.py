"""Draw random components, and check their formats, flags and derivatives on the CPU and then on each other device.

nnet-component-test
nnet-component-test --import=my_component.py --type=MyComponent --device=cpu
"""

from __future__ import annotations

import shlex
import time
from argparse import Namespace

from nnet.cli.parsing.flags import Flags, at_least
from nnet.components import Component, component_types
from nnet.devices import get_device
from nnet.devices.choice import survey_devices
from nnet.errors import ConfigError, suggest
from nnet.progress import track
from nnet.testing import check_component


def main(argv: list[str]) -> int:
    flags = Flags("nnet-component-test", __doc__)
    flags.option("device", "", "only this one: cpu, cuda[:N] or opencl[:N]", metavar="NAME")
    flags.option("srand", 0, "the seed")
    flags.option("type", "", "only this type, such as TdnnComponent or Tdnn", metavar="NAME")
    flags.option("num-components", 200, "how many to draw; the types take turns", at_least(1))
    args = flags.parse(argv)

    kinds = _kinds(args.type)
    # The types take turns, and each counts its own draws, so that --type repeats the same components.
    draws = [(kinds[number % len(kinds)], number // len(kinds)) for number in range(args.num_components)]
    usable, skipped = _devices(args.device)
    summary, failed = [], 0
    for device in usable:
        start = time.perf_counter()
        for kind, draw in track(draws, device, "components", len(draws)):
            if not _passes(kind, draw, device, args):
                failed += 1
        summary.append(f"{device}: {len(draws)} components in {time.perf_counter() - start:.1f} s")
    summary += [f"{device}: skipped: {reason}" for device, reason in skipped.items()]
    print(*summary, f"{len(usable) * len(draws) - failed} passed, {failed} failed", sep="\n")
    return 1 if failed or not usable else 0


def _devices(name: str) -> tuple[list[str], dict[str, str]]:
    """The devices to test on, and the reason for skipping each of the others."""
    if name:
        return [get_device(name).name], {}
    survey = survey_devices()
    return list(survey.usable), survey.unusable


def _kinds(name: str) -> list[type[Component]]:
    types = component_types()
    if not name:
        return list(types.values())
    if found := types.get(name) or types.get(f"{name}Component"):
        return [found]
    raise ConfigError(f"unknown component type '{name}'{suggest(name.removesuffix('Component') + 'Component', types)}")


def _passes(kind: type[Component], draw: int, device: str, args: Namespace) -> bool:
    failures = check_component(kind, device, args.srand, draw)
    for failure in failures:
        print(f"FAIL {kind.__name__} on {device}: {failure}")
    if failures:
        flags = [f"--import={module}" for module in getattr(args, "import")]
        flags += [
            f"--device={device}",
            f"--srand={args.srand}",
            f"--type={kind.__name__}",
            f"--num-components={draw + 1}",
        ]
        print("  to repeat it:", shlex.join(["nnet-component-test", *flags]), flush=True)
    return not failures
