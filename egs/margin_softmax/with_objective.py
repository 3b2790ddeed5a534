"""The additive-margin softmax as an objective of `nnet.train`."""

import numpy as np

import nnet

SCALE, MARGIN = 15, 0.2


def margin_softmax(cosines, labels):
    """The log-probability of the labels, when each must win by the margin, and its derivative."""
    is_label = np.arange(cosines.shape[1]) == labels[:, None]
    logits = SCALE * (cosines - MARGIN * is_label)
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return log_probabilities[is_label].sum(), SCALE * (is_label - np.exp(log_probabilities))


def train(network, feats, labels, epochs, seed):
    nnet.train(
        network,
        feats,
        labels,
        objective=margin_softmax,
        num_epochs=epochs,
        learning_rate=0.003,
        final_learning_rate=0.0002,
        stats_minibatches=20,
        srand=seed,
    )
