import copy
import pickle

import pytest
import torch
from torch import float16, float32, float64, nn
from torch.testing import assert_close

from hetero import CudaAdapter, DontCast, HeteroError


class Parallel(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 2) for _ in range(count))

    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def check_against_float32_copy(wrapper, input_type, output_type, device):
    wrapper.to(device).zero_grad()
    reference = Parallel(len(wrapper.module.layers))
    reference.load_state_dict({name: w.cpu() for name, w in wrapper.module.state_dict().items()})
    data = [torch.randn(3, 4, dtype=float64) for _ in reference.layers]
    upstream = [torch.randn(3, 2, dtype=float64) for _ in reference.layers]

    def run(model, input_type, output_type, device):
        inputs = [x.to(device, input_type, copy=True).requires_grad_() for x in data]
        outputs = model(inputs)
        torch.autograd.backward(outputs, [g.to(device, output_type) for g in upstream])
        return outputs, [x.grad for x in inputs], [weight.grad for weight in model.parameters()]

    actual = run(wrapper, input_type, output_type, device)
    expected = run(reference.to(device), float32, float32, device)
    for got, wanted, dtype in zip(
        actual, expected, (output_type, input_type, float32), strict=True
    ):
        assert_close(
            [t.cpu() for t in got], [t.to("cpu", dtype) for t in wanted], atol=1e-6, rtol=0
        )


@pytest.mark.parametrize("layers", [1, 2])
def test_the_makers_cases(device, layers):
    casting = DontCast(Parallel(layers), cast_in=True)
    check_against_float32_copy(casting, float64, float64, device)
    check_against_float32_copy(DontCast(Parallel(layers)), float32, float32, device)
    check_against_float32_copy(casting.float(), float32, float32, device)
    check_against_float32_copy(casting.double(), float64, float64, device)


def test_casting_one_way_only(device):
    in_only = DontCast(Parallel(1), cast_in=True, cast_out=False).double()
    check_against_float32_copy(in_only, float64, float32, device)
    out_only = DontCast(Parallel(1), cast_out=True).double()
    check_against_float32_copy(out_only, float32, float64, device)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, float16),
        (nn.Module.float, float32),
        (lambda model: model.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda model: model.type(float16), float16),
        (lambda model: model.half().cpu().share_memory(), float16),
    ],
)
def test_a_parents_cast_sets_the_outer_type_and_spares_every_bit(cast, dtype):
    inner = nn.BatchNorm1d(4, dtype=float64)
    nn.init.normal_(inner.weight)
    before = copy.deepcopy(inner.state_dict())
    model = cast(nn.Sequential(DontCast(inner, cast_in=True)))
    assert_close(inner.state_dict(), before, atol=0, rtol=0)
    assert model(torch.randn(3, 4, dtype=float64)).dtype == dtype


def test_the_module_follows_a_move_but_not_the_cast_that_comes_with_it(accelerator):
    inner = nn.Linear(4, 2)
    nn.Sequential(DontCast(inner)).to(accelerator, float16)
    assert (inner.weight.device, inner.weight.dtype) == (accelerator, float32)


def test_integers_and_keywords_reach_the_module_as_they_are():
    table = nn.Embedding(3000, 2, dtype=float16)
    output = DontCast(table, cast_in=True).float()(input=torch.tensor([2049]))
    assert_close(output[0], table.weight[2049].float())


def test_the_type_comes_from_the_argument_then_parameters_then_buffers():
    norm = nn.BatchNorm1d(2, affine=False, dtype=float64)
    assert DontCast(norm).module_type == float64
    assert DontCast(nn.Sequential(norm, nn.Linear(2, 2))).module_type == float32
    assert DontCast(nn.Sequential(DontCast(nn.Linear(2, 2)), norm)).module_type == float64
    rounding = DontCast(nn.Identity(), cast_in=True, module_type="torch.HalfTensor")
    assert rounding(torch.tensor([2049.0])).tolist() == [2048]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.ReLU(), True), "type of ReLU.*pass module_type"),
        ((nn.ReLU(), False, True), "pass module_type"),
        ((nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).half()), True), "pass module_type"),
        ((nn.ReLU(), True, None, "flaot32"), "did you mean 'float32'"),
        ((nn.ReLU(), True, None, torch.int64), "pass a floating type"),
        ((torch.relu,), "pass an nn.Module"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(HeteroError, match=message):
        DontCast(*arguments)


@pytest.fixture(params=[lambda module: DontCast(module, cast_in=True), CudaAdapter])
def wrap(request):
    return request.param


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_both_types(wrap, duplicate):
    original = wrap(nn.Linear(4, 2)).double()
    twin, x = duplicate(original), torch.randn(3, 4)
    assert_close(twin(x), original(x))
    assert twin.half().module.weight.dtype == float32 and original(x).dtype == float64


def test_a_state_dict_round_trip(wrap):
    source, target = wrap(nn.Linear(4, 2)).half(), wrap(nn.Linear(4, 2)).half()
    target.load_state_dict(source.state_dict())
    assert_close(target.module.state_dict(), source.module.state_dict(), atol=0, rtol=0)


def test_autocast_stops_at_the_wrapper(wrap):
    inner, x = nn.Linear(4, 2), torch.randn(3, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = wrap(inner).float()(x), DontCast(inner)(x)
    assert_close(outputs, (inner(x.float()),) * 2, atol=0, rtol=0)


def test_two_forwards_before_a_backward_accumulate_scaled_gradients(wrap, device):
    inner = nn.Linear(4, 2)
    reference = copy.deepcopy(inner)
    wrapper = wrap(inner).to(device, float64)
    first, second = torch.randn(3, 4), torch.randn(5, 4)
    outputs = [wrapper(x.to(device, float64)) for x in (first, second)]
    (outputs[0].sum() * 0.5).backward()
    (outputs[1].sum() * 3).backward()
    (reference(first).sum() * 0.5 + reference(second).sum() * 3).backward()
    assert_close(inner.weight.grad.cpu(), reference.weight.grad)


def test_nothing_is_copied_where_nothing_differs(wrap):
    inner = nn.Identity()
    inner.register_buffer("scale", torch.ones(1))
    x = torch.ones(2)
    assert wrap(inner)(x) is x


def test_torch_compile(wrap):
    model = nn.Sequential(nn.Tanh(), wrap(nn.Linear(4, 2))).double()
    x = torch.randn(3, 4, dtype=float64)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
