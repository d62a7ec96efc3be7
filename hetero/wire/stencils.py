"""All that is the same in the frames of one small tensor on one edge, from run to run."""

from torch import Tensor

from hetero.wire.frames import PREFIX, Frame, elements_of, encode
from hetero.wire.messages import Forward
from hetero.wire.values import Parcel


class Stencil:
    """Frames with the same `text` differ only in their run, and in the elements from `start` on."""

    __slots__ = ("_checksum", "_dtype", "_padded", "_shape", "size", "start", "text")

    def __init__(self, header: Forward, sample: Tensor) -> None:
        head, padding, elements = encode(header, Parcel(None, [sample]))
        _, run, checksum = PREFIX.unpack_from(head)
        self.text: bytes = head[PREFIX.size :]
        self.start = len(head) + len(padding)
        self.size = self.start + len(elements)
        self._checksum, self._padded = checksum ^ run, self.text + padding
        self._dtype, self._shape = sample.dtype, sample.shape

    def view_of(self, tensor: Tensor) -> memoryview:
        """Its elements, for as long as it lives. ValueError if it is unlike the sample."""
        if tensor.shape != self._shape or tensor.dtype is not self._dtype:
            raise ValueError("the tensor does not fit the stencil")
        return elements_of(tensor)

    def fill(self, run: int, elements: memoryview) -> Frame:
        return [PREFIX.pack(len(self.text), run, self._checksum ^ run), self._padded, elements]
