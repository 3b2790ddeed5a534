"""What a training run keeps in its folder."""

from __future__ import annotations

import csv
import io
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from nnet.errors import ConfigError, FormatError, import_extra
from nnet.formats.files import check_writable, open_output, reporting
from nnet.network import Network
from nnet.training import checkpoint


@dataclass(frozen=True)
class Metrics:
    """One epoch. Objectives are means over `frames` targets, and higher is better."""

    epoch: int
    steps: int
    frames: float
    learning_rate: float | None
    objective: float
    valid_objective: float | None = None
    valid_accuracy: float | None = None


class RunFolder:
    def __init__(self, path: Path, network: Network, plot: bool) -> None:
        self.path, self._plot = path, plot
        self.model = path / ("final.mdl" if network.transitions else "final.raw")
        self.checkpoint, self.metrics = path / "checkpoint.msgpack", path / "metrics.csv"

    def prepare(self) -> None:
        """Find now whatever would stop the results from being written."""
        if self._plot:
            import_extra("matplotlib.figure", "plot")
        with reporting(str(self.path), "make the folder"):
            self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.model, self.checkpoint, self.metrics):
            check_writable(path)

    def unfinished(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """The state of a run with these settings that stopped here, if there is one."""
        if not self.checkpoint.exists():
            return None
        try:
            state = checkpoint.load(self.checkpoint)
        except FormatError as error:
            raise FormatError(f"{error}; --restart starts afresh") from None
        old = state.get("settings")
        if changed := [name for name, value in settings.items() if not isinstance(old, dict) or old.get(name) != value]:
            names = ", ".join(name.replace("_", "-") for name in changed[:8])
            raise ConfigError(f"{self.path} holds an unfinished run that differs in: {names}; --restart discards it")
        return state

    def write_metrics(self, history: list[Metrics]) -> None:
        text = io.StringIO()
        rows = (
            [f"{value:.7g}" if isinstance(value, float) else value for value in astuple(epoch)] for epoch in history
        )
        csv.writer(text, lineterminator="\n").writerows([[entry.name for entry in fields(Metrics)], *rows])
        with open_output(self.metrics) as file:
            file.write(text.getvalue().encode())

    def finish(self, network: Network, history: list[Metrics]) -> None:
        self.write_metrics(history)
        network.write(self.model)
        self.checkpoint.unlink(missing_ok=True)
        if self._plot:
            self._draw(history)

    def _draw(self, history: list[Metrics]) -> None:
        figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
        axes, epochs = figure.subplots(), [each.epoch for each in history]
        axes.plot(epochs, [each.objective for each in history], ".-", label="training")
        if history[0].valid_objective is not None:
            axes.plot(epochs, [each.valid_objective for each in history], ".-", label="validation")
        axes.set(xlabel="epoch", ylabel="objective per frame")
        axes.legend()
        with open_output(self.path / "learning-curve.png") as file:
            figure.savefig(file, format="png")
