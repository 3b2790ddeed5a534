"""Now `observing`."""

from nnet.devices.device import Command
from nnet.devices.replay.observing import Observer


class Listener(Observer):
    listening = Observer.observing

    def on_command(self, command: Command) -> None:
        self.hear(command)  # type: ignore[attr-defined]

    def on_other(self) -> None:
        self.hear_other()  # type: ignore[attr-defined]
