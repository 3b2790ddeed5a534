"""What is done to a network's output after it is computed: the priors, the acoustic scale and the exponential."""

from __future__ import annotations

import numpy as np

from nnet.devices import Expr, Matrix, exp, kernel
from nnet.errors import ConfigError
from nnet.graph.graph import Graph
from nnet.runtime.options import StreamOptions


@kernel
def _scaled_output(y: Expr, log_priors: Expr, scale: Expr, apply_exp: bool) -> Expr:
    scaled = (y - log_priors) * scale
    return exp(scaled) if apply_exp else scaled


class OutputScaling:
    """The priors are those that the network has now. They belong to `output`, so an inner node has none."""

    def __init__(self, network: Graph, options: StreamOptions) -> None:
        self._scale, self._apply_exp = options.acoustic_scale, options.apply_exp
        self._log_priors: Matrix | float = 0.0
        if options.use_priors and options.node == "output" and len(network.priors):
            if len(network.priors) != network.dim("output"):
                raise ConfigError(f"{len(network.priors)} priors do not fit {network.dim('output')} outputs")
            with np.errstate(divide="ignore"):
                self._log_priors = network.device.matrix(np.log(network.priors))

    def apply(self, y: Matrix) -> None:
        """Change these output rows in place."""
        if self._log_priors or self._scale != 1 or self._apply_exp:
            _scaled_output(y, self._log_priors, self._scale, self._apply_exp, out=y)
