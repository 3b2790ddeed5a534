"""From tables, arrays and egs to minibatches. `source` is the protocol that the run relies on."""
