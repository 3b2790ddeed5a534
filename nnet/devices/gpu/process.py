"""What drivers need from the process around them: settings in its environment, and a folder to write to."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache

from nnet import system


def at_exit(action: Callable[[], object]) -> None:
    """At the end of this process, and not of a forked one."""
    process = os.getpid()

    def act_if_not_forked() -> None:
        if os.getpid() == process:
            action()

    atexit.register(act_if_not_forked)


@contextlib.contextmanager
def environment(defaults: dict[str, str | None]) -> Iterator[None]:
    """Variables for a driver to read as it loads. The user's own values win, and child processes inherit none."""
    added = {name: value for name, value in defaults.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@cache
def scratch_folder() -> str | None:
    """A private folder that goes with the process. Code must be able to run from it: PoCL loads libraries there."""
    with contextlib.suppress(OSError):
        if system.allows_running_code(tempfile.gettempdir()):
            folder = tempfile.mkdtemp(prefix="nnet-")
            at_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
            return folder
    return None
