"""What a training run keeps in its folder."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from nnet.errors import ConfigError, FormatError, import_extra
from nnet.formats.io.files import check_writable, open_output, reporting
from nnet.formats.io.jobs import allow_replacing
from nnet.formats.io.stream import encode
from nnet.network import Network
from nnet.training.options import TrainOptions
from nnet.training.run import checkpoint
from nnet.training.run.metrics import Metrics

_MOST_NAMED = 8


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

    def unfinished(self, settings: Mapping[str, object], rank: int) -> checkpoint.State | None:
        """The state of a run with these settings that stopped here, if there is one."""
        allow_replacing(self.checkpoint)
        if not self.checkpoint.exists():
            return None
        try:
            state = checkpoint.load(self.checkpoint, rank)
        except FormatError as error:
            raise FormatError(f"{error}; --restart starts afresh") from None
        saved = state["settings"] if isinstance(state.get("settings"), dict) else {}
        # An option that is newer than the checkpoint had its default, and a digest that is newer is taken on trust.
        unknown = {name: settings[name] for name in ("ivectors", "validation data") if name in settings}
        if changed := differences(settings, TrainOptions().lasting() | unknown | saved):
            raise ConfigError(f"{self.path} holds an unfinished run that differs in: {changed}; --restart discards it")
        return state

    def write_metrics(self, history: list[Metrics]) -> None:
        rows = [epoch.columns() for epoch in history]
        names = dict.fromkeys(name for row in [Metrics(0, 0, 0, 0, 0).columns(), *rows] for name in row)
        text = io.StringIO()
        writer = csv.DictWriter(text, list(names), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {name: f"{value:.7g}" if isinstance(value, float) else value for name, value in row.items()}
            )
        with open_output(self.metrics) as file:
            file.write(encode(text.getvalue()))

    def finish(self, network: Network, history: list[Metrics]) -> None:
        self.write_metrics(history)
        network.write(self.model)
        self.checkpoint.unlink(missing_ok=True)
        if self._plot:
            draw_curve(history, self.path / "learning-curve.png")


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> str:
    """The first few settings that differ, as a list to read."""
    names = [name for name in {**first, **second} if not _are_equal(first.get(name), second.get(name))]
    return ", ".join(str(name).replace("_", "-") for name in names[:_MOST_NAMED])


def _are_equal(first: object, second: object) -> bool:
    """A damaged checkpoint may hold an array, whose comparison gives no single answer."""
    return (first == second) is True


def _labels_file(folder: Path, output: str) -> Path:
    return folder / ("labels.txt" if output == "output" else f"labels.{output}.txt")


def check_labels_file(folder: Path, output: str) -> None:
    """It may replace an earlier run's, but not a file of the user's with that name, such as the targets themselves."""
    path = _labels_file(folder, output)
    if path.is_file():
        rows = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
        if any(row[1:] != [b"%d" % number] for number, row in enumerate(rows)):
            raise ConfigError(f"{path}: the numbers of the labels would replace this file; rename it, or change --out")


def write_label_names(folder: Path, output: str, numbers: Mapping[str, int]) -> None:
    """As a symbol table of Kaldi's."""
    with open_output(_labels_file(folder, output)) as file:
        file.write(encode("".join(f"{name} {number}\n" for name, number in numbers.items())))


def draw_curve(history: list[Metrics], path: Path) -> None:
    """The objectives, and below them any accuracy."""
    figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
    has_accuracy = history[0].valid_accuracy is not None
    panels = figure.subplots(2 if has_accuracy else 1, sharex=True, squeeze=False)[:, 0]
    epochs = [each.epoch for each in history]
    panels[0].plot(epochs, [each.objective for each in history], ".-", label="training")
    if history[0].valid_objective is not None:
        panels[0].plot(epochs, [each.valid_objective for each in history], ".-", label="validation")
    panels[0].set(ylabel="objective per frame")
    panels[0].legend()
    if has_accuracy:
        panels[1].plot(epochs, [each.valid_accuracy for each in history], ".-", color="C1")
        panels[1].set(ylabel="validation accuracy")
    panels[-1].set(xlabel="epoch")
    panels[-1].locator_params(axis="x", integer=True)
    with open_output(path) as file:
        figure.savefig(file, format="png")
