"""All that is the same in the frames of one small tensor on one edge, from run to run."""

from torch import Tensor

from hetero.wire.frames import MEMORY, PREFIX, encode
from hetero.wire.messages import Forward
from hetero.wire.values import Parcel


class Stencil:
    """Frames with the same `text` differ only in their run and in their last `size` bytes."""

    __slots__ = ("_checksum", "_length", "_padded", "dtype", "shape", "size", "text")

    def __init__(self, header: Forward, sample: Tensor) -> None:
        head, padding, _ = encode(header, Parcel(None, [sample]))
        self._length, run, checksum = PREFIX.unpack_from(head)
        self._checksum = checksum ^ run
        self.text: bytes = head[PREFIX.size :]
        self._padded = self.text + padding
        self.dtype, self.shape, self.size = sample.dtype, sample.shape, sample.nbytes

    def fill(self, run: int, tensor: Tensor) -> bytes:
        """The frame for a dense CPU tensor. ValueError if it is unlike the sample."""
        if tensor.shape != self.shape or tensor.dtype is not self.dtype:
            raise ValueError("the tensor does not fit the stencil")
        tensor = tensor.contiguous()
        address = tensor.data_ptr()
        prefix = PREFIX.pack(self._length, run, self._checksum ^ run)
        return b"".join((prefix, self._padded, MEMORY[address : address + self.size]))
