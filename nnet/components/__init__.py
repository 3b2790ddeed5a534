"""Kaldi's components, by their Kaldi names (`from nnet.components import AffineComponent`), and the parts of one.

`contract/` says what a component is, and `families/` has the components. The public names are listed in __init__.pyi.
"""

from nnet.components import catalog

__getattr__, __dir__, __all__ = catalog.load, catalog.list_names, catalog.PUBLIC_NAMES
