"""The adapter rule, and explicit conversion."""

import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from hetero import HeteroError, convert, type_name
from hetero.adapters import adapt, tensors_in

Pair = namedtuple("Pair", "left right")
CPU_NAMES = {
    "torch.FloatTensor": torch.float32,
    "torch.DoubleTensor": torch.float64,
    "torch.ByteTensor": torch.uint8,
    "torch.CharTensor": torch.int8,
    "torch.ShortTensor": torch.int16,
    "torch.IntTensor": torch.int32,
    "torch.LongTensor": torch.int64,
}


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    label: str = field(init=False, default="kept")


class Batch(list):
    pass


CONTAINERS = {
    "tuple": lambda x: (x, None, 1, 2.5, "text", torch.float16, torch.Size([2])),
    "deep": lambda x: [{"a": [(x,)]}],
    "list subclass": lambda x: Batch([x]),
    "named tuple": lambda x: Pair(1, x),
    "torch result": lambda x: torch.return_types.max((x, 1)),
    "dataclass": Record,
    "ordered dict": lambda x: OrderedDict(a=x),
    "default dict": lambda x: defaultdict(list, a=x),
    "user dict": lambda x: UserDict(a=x),
    "read-only mapping": lambda x: MappingProxyType({"a": x}),
}


@pytest.mark.parametrize("holding", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_keep_their_class_and_the_original_is_unchanged(holding):
    x = torch.ones(2)
    value = holding(x)
    assert repr(adapt(value, dtype=torch.float64)) == repr(holding(x.double()))
    assert repr(value) == repr(holding(x))
    assert adapt(value, "cpu", torch.float32) is value


def test_only_floating_tensors_are_cast(device):
    values = [torch.tensor([2049]), torch.tensor([True]), torch.tensor([1.5])]
    results = adapt(values, device, torch.float16)
    assert [result.dtype for result in results] == [torch.int64, torch.bool, torch.float16]
    assert [result.device for result in results] == [device] * 3
    assert [result.item() for result in results] == [2049, True, 1.5]


def test_gradients_arrive_in_the_type_and_place_of_their_value(device):
    x = torch.randn(300, 200, dtype=torch.float64, requires_grad=True)
    back = adapt(adapt(x, device, torch.float32) * 3, "cpu", torch.float64)
    (gradient,) = torch.autograd.grad(back.square().sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, 18 * x, rtol=1e-6, atol=0)
    gradient.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 18))


def test_a_tensor_that_occurs_twice_is_converted_once(device):
    x = torch.ones(2)
    first, (second,) = adapt((x, [x]), device, torch.float64)
    assert first is second


def test_a_later_call_changes_no_earlier_result(accelerator):
    results = [adapt(adapt(torch.full((100_000,), i), accelerator), "cpu") for i in range(10)]
    assert [result.unique().tolist() for result in results] == [[i] for i in range(10)]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(accelerator):
    packed = adapt(pack_sequence([torch.ones(2, 1)]), accelerator)
    assert packed.data.device == accelerator and packed.batch_sizes.is_cpu


def test_an_unknown_object_is_named_or_passed():
    value = [torch.ones(1), {1, 2}]
    with pytest.raises(HeteroError, match="type 'set'"):
        adapt(value, dtype=torch.float64)
    assert adapt(value, dtype=torch.float64, strict=False)[1] is value[1]
    assert tensors_in(value) == value[:1]


def test_a_value_that_contains_itself_is_named():
    value = []
    value.append(value)
    with pytest.raises(HeteroError, match="'list' that contains itself"):
        adapt(value)


def test_one_to_twelve_through_100_random_conversions(device):
    original = torch.arange(1, 13).view(3, 4)
    targets = [*CPU_NAMES, torch.float16, "bfloat16", device, torch.ones(1).to(device)]
    targets += ["torch.CudaTensor", "torch.CudaLongTensor"] if device.type == "cuda" else []
    x = original
    for target in random.Random(0).choices(targets, k=100):
        x = convert(x, target)
        assert x.cpu().tolist() == original.tolist()


@pytest.mark.parametrize("dimensions", range(1, 11))
def test_copies_of_expanded_sliced_and_transposed_tensors(device, dimensions):
    x = torch.randn([3] * dimensions)
    for view in (
        lambda t: t[:1].expand(x.shape),
        lambda t: t[..., ::2],
        lambda t: t.swapdims(0, -1),
    ):
        assert torch.equal(convert(view(x), device).cpu(), view(x))
        assert torch.equal(convert(view(x.to(device)), "torch.DoubleTensor"), view(x).double())


def test_a_random_permutation_of_seven_dimensions(device):
    x, order = torch.randn(2, 3, 4, 5, 6, 7, 8), torch.randperm(7).tolist()
    assert torch.equal(convert(convert(x, device).permute(order), "cpu"), x.permute(order))


@pytest.mark.parametrize(("name", "dtype"), CPU_NAMES.items())
def test_torch7_names(name, dtype):
    x = convert(torch.empty(0, 4, dtype=torch.bfloat16), name)
    assert (x.dtype, x.shape, type_name(x)) == (dtype, (0, 4), name)
    assert all(convert(x, to) is x for to in (name, dtype, x, "cpu", getattr(torch, name[6:])))


@pytest.mark.gpu
def test_torch7_names_on_a_gpu():
    x = convert(torch.arange(3), "torch.CudaTensor")
    assert x.is_cuda and x.dtype == torch.float32 and type_name(x) == "torch.CudaTensor"
    assert convert(x, "torch.CudaTensor") is x
    assert type_name(convert(x, "torch.cuda.DoubleTensor")) == "torch.CudaDoubleTensor"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: convert(x, "torch.FlotTensor"), "'torch.FlotTensor'.*'torch.FloatTensor'"),
        (lambda x: convert(x, ""), "unknown type name ''"),
        (lambda x: convert(x, 3), "type 'int'"),
        (lambda x: convert([x, object()], torch.float64), "type 'object'"),
        (lambda x: convert(x, "cuda:99"), "cannot use cuda:99"),
        (lambda x: convert(x.to("meta"), "cpu"), "meta tensor"),
        (lambda x: type_name([x]), "type 'list'"),
        (lambda x: type_name(x.cfloat()), "complex64 tensor on cpu has no Torch7 name"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(HeteroError, match=message):
        call(torch.ones(2))
