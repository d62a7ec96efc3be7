import random
import zlib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hetero.errors import ConversionError, WireError
from hetero.transport.frames import PREFIX, decode, encode, size_of, write_into
from hetero.transport.messages import Forward, RunMeta
from hetero.transport.values import pack
from tests.pipeline.modules import Pair, Summary

HEADER = Forward(RunMeta(7, ("a", "b.0"), seeds={"a": 0.5}), -1, 0)
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"


def joined(value):
    frame = encode(HEADER, pack(value))
    data = np.empty(size_of(frame), np.uint8)
    write_into(data.data, frame)
    return data


def round_trip(value):
    header, payload = decode(joined(value))
    assert header == HEADER
    return payload.unpack()


@pytest.mark.parametrize("dtype", DTYPES.split())
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5), (1, 1), (1100, 1000)])
def test_every_type_and_shape_keeps_its_values(dtype, shape):
    tensor = (torch.rand(shape) * 100).to(getattr(torch, dtype))
    views = [tensor, tensor.t(), tensor.flatten()[1::2], tensor.conj()]
    assert_close(round_trip(views), views, rtol=0, atol=0)


def test_structure_classes_and_sharing_survive():
    tensor = torch.ones(2, requires_grad=True)
    value = {
        1: (tensor, [None, True, 2**70, -3, 1.5, "text", b"raw"]),
        "object": Summary(Pair(tensor, torch.float16), "note"),
        ("a", "b"): OrderedDict(size=torch.Size([2])),
    }
    copy = round_trip(value)
    assert copy[1][1] == value[1][1]
    assert copy["object"].pair.low is copy[1][0] and copy[1][0].requires_grad
    assert (type(copy["object"].pair), copy["object"].pair.high) == (Pair, torch.float16)
    assert type(copy["a", "b"]) is OrderedDict and type(copy["a", "b"]["size"]) is torch.Size


def test_a_sparse_tensor_stays_sparse():
    sparse = torch.eye(4).to_sparse()
    assert_close(round_trip(sparse).coalesce(), sparse)


def test_only_large_tensors_share_the_frame():
    data = joined([torch.ones(10), torch.ones(1 << 18)])
    small, large = decode(data)[1].unpack()
    data[:] = 0
    assert small.all() and not large.any()


def test_sending_leaves_a_tensor_resizable():
    tensor = torch.ones(1 << 16)
    joined(tensor)
    assert tensor.resize_(1 << 17).numel() == 1 << 17


def test_what_cannot_cross_is_named():
    with pytest.raises(ConversionError, match="a generator cannot cross"):
        pack([(each for each in "ab")])
    with pytest.raises(ConversionError, match="holds no data"):
        joined(torch.ones(1, device="meta"))


def test_a_damaged_frame_is_refused_or_read_but_never_crashes():
    rng = random.Random(0)
    whole = joined([torch.randn(9), torch.eye(3).to_sparse(), Pair(1, "a")]).tobytes()
    refused = 0
    for _ in range(5000):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])])
        for _ in range(rng.randrange(4) if data else 0):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert decode(bytes(data))[1].unpack()[2] == Pair(1, "a")
        except WireError:
            refused += 1
    assert 2500 < refused < 5000


def test_a_lying_header_with_a_good_checksum_is_refused_or_read():
    rng = random.Random(1)
    whole = joined([torch.randn(3, 3), torch.eye(3).to_sparse(), torch.arange(5)]).tobytes()
    length = int.from_bytes(whole[:4], "little")
    refused = 0
    for _ in range(10_000):
        text = bytearray(whole[20 : 20 + length])
        text[rng.randrange(length)] = rng.randrange(256)
        data = PREFIX.pack(length, 0, zlib.crc32(text)) + text + whole[20 + length :]
        try:
            tensors = decode(data)[1].tensors
            assert sum(each.nbytes for each in tensors if not each.is_sparse) <= len(data)
        except WireError:
            refused += 1
    assert refused > 5000


def test_a_frame_that_lacks_its_last_byte_is_refused():
    data = b"".join(encode(Forward(RunMeta(7, ("a",)), 0, -1), pack([torch.ones(2, 3)])))
    with pytest.raises(WireError, match="ends before"):
        decode(data[:-1])
