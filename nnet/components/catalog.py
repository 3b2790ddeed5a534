"""The names in this package's __init__.pyi. Each is imported on first use, so a program loads only what it needs."""

import os

import lazy_loader

load, list_names, PUBLIC_NAMES = lazy_loader.attach_stub(
    "nnet.components", os.path.join(os.path.dirname(__file__), "__init__.py")
)

BUILT_IN = [
    name for name in PUBLIC_NAMES if name.endswith("Component") and name not in ("Component", "UpdatableComponent")
]
