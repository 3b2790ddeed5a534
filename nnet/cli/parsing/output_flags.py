"""The flags of a conf that choose the outputs to train, and give each its own targets or objective."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nnet.cli.parsing.flags import Arguments, Flags, attribute_of, to_table
from nnet.cli.parsing.imports import imported_name
from nnet.errors import ConfigError, located, suggest
from nnet.formats.text.settings import Setting
from nnet.network import Network
from nnet.objectives.framewise import BUILT_IN
from nnet.objectives.function import ObjectiveFunction
from nnet.scalars import to_float

_FOR_EACH_OUTPUT = ("targets", "valid-targets", "objective")


def add_output_choices(flags: Flags) -> None:
    help = "the outputs to train, as in output,aux:0.3; each may have its --targets.NAME and --objective.NAME"
    flags.option("outputs", None, help, _to_weights, "NAME[:WEIGHT],...")
    flags.option("objective", "", "linear, quadratic, or a function that --import defines", metavar="NAME")


def _to_weights(text: str) -> dict[str, float]:
    weights = {}
    for item in text.replace(",", " ").split():
        name, colon, weight = item.partition(":")
        if not name or name in weights:
            raise ValueError("expected each output once, as in output,aux:0.3")
        weights[name] = to_float(weight) if colon else 1.0
    return weights


class OutputFlags:
    """Flags such as `--targets.aux`. No network is known yet, so each such flag that the user gave is declared."""

    def __init__(self, flags: Flags, settings: Iterable[Setting]) -> None:
        names = dict.fromkeys(setting.name for setting in settings)
        self._flags = [name for name in names if "." in name and name.partition(".")[0] in _FOR_EACH_OUTPUT]
        for flag in self._flags:
            flags.option(flag, "", "for that output", None if flag.startswith("objective.") else to_table)
        self.have_targets = any(flag.startswith("targets.") for flag in self._flags)

    def keywords(self, args: Arguments, network: Network) -> dict[str, Any]:
        """The keywords of `nnet.train`. Without --outputs, outputs that have targets of their own are trained too."""
        own = {kind: self._own(kind, args, network) for kind in _FOR_EACH_OUTPUT}
        outputs = args.outputs or None
        if outputs is None and own["targets"]:
            first = ["output"] if args.targets else []
            outputs = dict.fromkeys([*first, *own["targets"]], 1.0)
        trained = outputs or (network.output_dims if args.egs else ["output"])

        def by_output(kind: str, common: str) -> dict[str, str]:
            return (dict.fromkeys(trained, common) if common else {}) | own[kind]

        objectives = {name: _objective(text) for name, text in by_output("objective", args.objective).items()}
        return {
            "outputs": outputs,
            "objective": objectives or None,
            "targets": by_output("targets", args.targets) or None,
            "valid_targets": by_output("valid-targets", args.valid_targets) or None,
        }

    def _own(self, kind: str, args: Arguments, network: Network) -> dict[str, str]:
        """The values of one kind of flag, by output."""
        outputs = {Setting.parse(name).name: name for name in network.output_dims}  # as a flag spells them
        values = {}
        for flag in self._flags:
            prefix, _, output = flag.partition(".")
            if prefix == kind:
                if output not in outputs:
                    raise ConfigError(f"--{flag}: the network has no output '{output}'{suggest(output, outputs)}")
                values[outputs[output]] = getattr(args, attribute_of(flag))
        return values


def _objective(name: str) -> str | ObjectiveFunction:
    if name in BUILT_IN:
        return name
    with located(f"--objective is {', '.join(BUILT_IN)} or a function"):
        function: ObjectiveFunction = imported_name(name)
        if not callable(function):
            raise ConfigError(f"'{name}' is not a function")
    return function
