"""Matrices: strided views of memory on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError, DeviceError

if TYPE_CHECKING:
    from nnet.devices.device import Device


class Buffer:
    """A block of a device's memory, which goes back to the pool when its last view is dropped."""

    __slots__ = ("capacity", "derived", "device", "storage")

    def __init__(self, device: Device, storage: Any, capacity: int) -> None:
        self.device, self.storage, self.capacity = device, storage, capacity
        self.derived: dict[Any, Any] | None = None  # what the device has made of the contents, until they change

    def __del__(self) -> None:
        self.device.pool.returned.append((self.capacity, self.storage))


class Matrix:
    """Element (i, j) is at `offset + i * stride + j` in the buffer. A vector is a matrix of one row.

    Slices are views: `m[2:5]`, `m[:, :3]`, `m[::2]`.
    """

    __slots__ = ("buffer", "cols", "offset", "rows", "stride")

    def __init__(self, buffer: Buffer, offset: int, rows: int, cols: int, stride: int) -> None:
        self.buffer, self.offset, self.rows, self.cols, self.stride = buffer, offset, rows, cols, stride

    @property
    def device(self) -> Device:
        return self.buffer.device

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def T(self) -> Transposed:
        """For use in `matmul`."""
        return Transposed(self)

    @property
    def is_contiguous(self) -> bool:
        return self.stride == self.cols or self.rows <= 1

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Matrix:
        rows, cols = index if isinstance(index, tuple) else (index, slice(None))
        down, across = range(self.rows)[rows], range(self.cols)[cols]
        if down.step < 1 or across.step != 1:
            raise ValueError("rows must be taken forwards, and columns one after another")
        offset = self.offset + down.start * self.stride + across.start
        return Matrix(self.buffer, offset, len(down), len(across), self.stride * down.step)

    def row_range(self, start: int, count: int) -> Matrix:
        if not 0 <= start <= start + count <= self.rows:
            raise IndexError(f"{count} rows from {start} are outside {self}")
        return Matrix(self.buffer, self.offset + start * self.stride, count, self.cols, self.stride)

    def columns(self, start: int, count: int) -> Matrix:
        if not 0 <= start <= start + count <= self.cols:
            raise IndexError(f"{count} columns from {start} are outside {self}")
        return Matrix(self.buffer, self.offset + start, self.rows, count, self.stride)

    def split(self, count: int) -> list[Matrix]:
        """`count` blocks of columns, of equal width."""
        width = self.cols // count
        return [self.columns(block * width, width) for block in range(count)]

    def blocks(self, width: int) -> Matrix:
        """The same elements in rows of `width`. Unless that is the present width, they must be contiguous."""
        if width == self.cols:
            return self
        if not self.is_contiguous or self.size % width:
            raise ValueError(f"{self} cannot be viewed in rows of {width}")
        return Matrix(self.buffer, self.offset, self.size // width, width, width)

    def same_view(self, other: Matrix) -> bool:
        return (
            self.buffer is other.buffer
            and (self.offset, self.rows, self.cols) == (other.offset, other.rows, other.cols)
            and (self.stride == other.stride or self.rows == 1)
        )

    def numpy(self, out: np.ndarray | None = None) -> np.ndarray:
        """A copy on the host, in `out` if that is given. It waits for the device."""
        out = np.empty(self.shape, self.device.dtype) if out is None else out
        if out.shape != self.shape:
            raise ValueError(f"{self} does not fit an array of shape {out.shape}")
        if self.size:
            self.device.download(self, out)
        return out

    def item(self) -> float:
        return self.numpy().item()

    def set(self, values: ArrayLike) -> None:
        """Copy from the host."""
        array = np.atleast_2d(np.asarray(values))
        if array.shape != self.shape:
            raise ConfigError(f"an array of shape {array.shape} does not fit a {self.rows} x {self.cols} matrix")
        if self.size:
            self.device.upload(self, array)

    def __repr__(self) -> str:
        return f"<{self.rows} x {self.cols} matrix on {self.device.name}>"


class Transposed(NamedTuple):
    matrix: Matrix


def mixed_devices(first: Device, second: Device) -> DeviceError:
    return DeviceError(f"matrices on {first.name} and on {second.name} cannot be used together")
