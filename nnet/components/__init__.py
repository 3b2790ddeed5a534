"""Kaldi's components, by their Kaldi names (`from nnet.components import AffineComponent`), and the parts of one.

`contract/` says what a component is, and `families/` has the components. The public names are listed in __init__.pyi.
"""

from nnet.components import catalog

__all__ = catalog.PUBLIC_NAMES
__getattr__ = catalog.load


def __dir__() -> list[str]:
    return list(__all__)
