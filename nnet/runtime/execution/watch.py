"""What recorded commands depend on: the attributes of the components that gave them.

The commands refer to the components' own matrices, so they see weights that are changed in place. Setting an
attribute, as an edit or a change of test mode does, makes them out of date.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, compress

from nnet.components import Component
from nnet.components.contract.protocols import HasDropout, is_replayable, leaves
from nnet.components.fields import Role


class Watch:
    """Lists the attributes of some components, and of their children, for `Replays.run`."""

    def __init__(self, components: Iterable[Component]) -> None:
        self._components = list(dict.fromkeys(chain.from_iterable([each, *leaves(each)] for each in components)))
        self._values = [vars(component).values() for component in self._components]  # live views
        self._are_replayable = all(map(is_replayable, self._components))

    def are_replayable(self) -> bool:
        return self._are_replayable

    def attributes(self) -> list[object]:
        return list(chain.from_iterable(self._values))


class TrainingWatch(Watch):
    """It leaves out rates, counts and dropout proportions, which a pass reads or changes only through `on_host`."""

    def __init__(self, components: Iterable[Component]) -> None:
        super().__init__(components)
        self._dropouts = [each for each in self._components if isinstance(each, HasDropout)]
        self._is_steady: list[bool] = []  # for each attribute, whether it is watched

    def attributes(self) -> list[object]:
        values = super().attributes()
        if len(values) != len(self._is_steady):  # a component has gained one, such as a cache
            self._is_steady = [not _varies(each, name) for each in self._components for name in vars(each)]
        return list(compress(values, self._is_steady))

    def dropping(self) -> tuple[float, ...]:
        """The part of a key that dropout decides: whether each proportion is 0, or in test mode its value."""
        return tuple(
            each.dropout_proportion if _is_in_test_mode(each) else float(each.dropout_proportion != 0)
            for each in self._dropouts
        )


def _is_in_test_mode(component: object) -> bool:
    return bool(vars(component).get("test_mode"))


def _varies(component: Component, name: str) -> bool:
    if component._is_function and name in component._function.argument_names:
        return False
    is_count = any(entry.name == name and entry.role is Role.SUM for entry in component.fields)
    return (is_count or name in component._varying) and isinstance(getattr(component, name), int | float)
