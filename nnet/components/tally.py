"""A count that kernels add to."""

from __future__ import annotations

from nnet.devices import Device, Matrix, assign


class Tally:
    """The count stays on the host, exactly as read, until a kernel needs it. `float()` then waits for the device."""

    def __init__(self, value: float = 0.0) -> None:
        self._value: float | Matrix = float(value)

    def cell(self, device: Device) -> Matrix:
        """The count as a 1 x 1 matrix, for `out=added(...)`."""
        if not isinstance(self._value, Matrix):
            self._value = device.matrix([self._value])
        return self._value

    def scale(self, factor: float) -> None:
        if isinstance(self._value, Matrix):
            assign(self._value, self._value if factor else 0.0, factor)
        else:
            self._value *= factor

    def add(self, alpha: float, other: Tally) -> None:
        if isinstance(other._value, Matrix):
            assign(self.cell(other._value.device), other._value, alpha, add=True)
        elif not isinstance(self._value, Matrix):
            self._value += alpha * other._value
        elif other._value:
            assign(self._value, other._value, alpha, add=True)

    def share_of(self, whole: float) -> float:
        return float(self) / whole if whole > 0 else 0.0

    def __float__(self) -> float:
        return self._value.item() if isinstance(self._value, Matrix) else self._value

    def __repr__(self) -> str:
        return f"Tally({float(self):g})"
