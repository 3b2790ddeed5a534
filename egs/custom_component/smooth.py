"""A component across time. It names the offsets that it reads, and its function gets the input at each."""

from nnet.components import INT, VECTOR, ReadsOffsets, UpdatableComponent, field, parameter
from nnet.devices import kernel, sigmoid


class SmoothComponent(ReadsOffsets, UpdatableComponent):
    """Moves each column towards the mean of its values `stride` frames before and after, by a trained share."""

    stride = field("Stride", INT, 1)
    gate = parameter("Gate", VECTOR, initial=0.0)

    @property
    def time_offsets(self):
        return -self.stride, 0, self.stride

    @kernel
    def function(x, gate):
        before, now, after = x
        return now + sigmoid(gate) * ((before + after) / 2 - now)
