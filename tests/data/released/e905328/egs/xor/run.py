"""Learns exclusive or with components and an optimizer alone: no network, no conf."""

import numpy as np

from nnet import Sgd
from nnet.components import AffineComponent, SigmoidComponent, TanhComponent

inputs = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
targets = np.array([[0], [1], [1], [0]])

layers = [
    AffineComponent(input_dim=2, output_dim=16, param_stddev=2, rng=0),
    TanhComponent(dim=16),
    AffineComponent(input_dim=16, output_dim=1, bias_stddev=0, rng=1),
    SigmoidComponent(dim=1),
]
gradients = {layer: layer.copy() for layer in layers if layer.parameters()}
for gradient in gradients.values():
    gradient.set_as_gradient()
sgd = Sgd(momentum=0.9)

for step in range(300):
    outputs, backwards = inputs, []
    for layer in layers:
        outputs, backward = layer.forward(outputs)
        backwards.append(backward)

    derivative = outputs - targets  # of half the squared error
    for number, layer in reversed(list(enumerate(layers))):
        gradient = gradients.get(layer)
        derivative = backwards[number](derivative, to_update=gradient)
        for name, value in layer.parameters().items():
            sgd.apply(step, 0.1, f"{number}.{name}", gradient.parameters()[name], value)
        if gradient:
            gradient.scale(0)

for given, output in zip(inputs, outputs):
    print(f"{given} -> {output[0]:.4f}")
