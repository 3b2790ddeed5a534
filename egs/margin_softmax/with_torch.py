"""The additive-margin softmax as a PyTorch loss, with PyTorch's optimiser."""

import numpy as np
import torch
from torch.nn import functional
from with_objective import MARGIN, SCALE

import nnet.torch

BATCH, SHORTEST = 64, 25


def batches(feats, labels, rng):
    """Recordings of like length, each padded to the longest by repeating its ends."""
    order = np.argsort([len(each) * rng.uniform(0.9, 1.1) for each in feats])
    groups = np.array_split(order, max(1, len(order) // BATCH))
    for number in rng.permutation(len(groups)):
        chosen = groups[number]
        length = max(SHORTEST, *(len(feats[i]) for i in chosen))
        x = [feats[i].take(np.arange(length) - (length - len(feats[i])) // 2, axis=0, mode="clip") for i in chosen]
        yield torch.tensor(np.array(x)), torch.tensor([labels[i] for i in chosen])


def train(network, feats, labels, epochs, seed):
    rng = np.random.default_rng(seed)
    embed = nnet.torch.Module(network, node="embedding", embedding=True)
    rows = embed.get_parameter("cosines/linear_params")
    optimizer = torch.optim.AdamW(embed.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for x, digits in batches(feats, labels, rng):
            cosines = embed(x) @ functional.normalize(rows).T
            loss = functional.cross_entropy(SCALE * (cosines - MARGIN * functional.one_hot(digits, len(rows))), digits)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        rows.copy_(functional.normalize(rows))  # so that the network's own output is the cosines
