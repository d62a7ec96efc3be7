"""`quantize: int8`, against plain torch with the dequantized weights."""

import copy
import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import InputError, ModuleError, SpecError
from hetero.modules import Blueprint
from hetero.modules.analysis.footprints import estimate_footprints
from hetero.modules.construction.partial import build_partly
from hetero.modules.int8 import products
from hetero.modules.int8.layers import quantized
from hetero.modules.int8.weights import Int8Weight, dequantize, quantize
from hetero.spec import load_spec
from hetero.storage import state_dicts
from tests.pipeline.oracle import Oracle

WIDTH = 64
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


class Net(nn.Module):
    """Attention reads its child's weight, two layers are tied, and the head is tied to a table."""

    def __init__(self, adapts=False, computes=False):
        super().__init__()
        self.first, self.twin = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.twin.weight = self.first.weight
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 40, 0.0, batch_first=True)
        self.table, self.head = nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 5)
        self.head.weight = self.table.weight
        self.requires_grad_(not adapts)
        self.adapter = nn.Linear(5, 5)
        self.factor = torch.ones(1).item() if computes else 1.0  # which the meta device cannot

    def forward(self, x):
        x = self.twin(self.first(x.to(next(self.parameters()).dtype)))
        x = (
            self.block(x[:, None])[:, 0]
            + x @ self.block.linear1.weight.T @ self.block.linear1.weight
        )
        return self.adapter(self.head(x)) * self.factor


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.div_(2)
        return super().forward(x)


def spec_of(fields=None, **module):
    module = {"name": "net", "type": f"{__name__}:Net", "quantize": "int8"} | module
    return {"inputs": {"x": {"shape": [-1, WIDTH]}}, "modules": [module]} | (fields or {})


def in_8_bits(module):
    spec = load_spec(spec_of())
    return quantized(module, spec.modules[0], spec)


def plain_like(pipeline, **args):
    plain = Net(**args).eval()
    plain.load_state_dict({k.removeprefix("net."): v for k, v in pipeline.state_dict().items()})
    return plain


def assert_same_with_gradients(ours, plain, x, **tolerances):
    found = []
    for compute in (ours, plain):
        with torch.no_grad():
            unrecorded = compute(x)
        leaf = x.clone().requires_grad_()
        (result := compute(leaf)).square().sum().backward()
        found.append((unrecorded, result, leaf.grad))
    assert_close(*found, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_is_by_half_a_step_at_most_and_happens_once(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(2000, 24) * torch.logspace(-9, 3, 2000)[:, None]).to(dtype)
    weight[0] = 0
    values, scale = quantize(weight)
    assert values.dtype is torch.int8 and scale.shape == (2000,)
    step = scale.double()[:, None]
    assert ((values * step - weight.double()).abs() <= 0.501 * step).all()
    assert (values[1200:].abs().amax(1) >= 64).all()
    again = dequantize(*quantize(dequantize(values, scale)))
    assert torch.equal(again, dequantize(values, scale))


@pytest.mark.parametrize("shape", [(7, 5), (3, 7, 5)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_weights_are_read_and_written_in_pieces_that_cut_rows(shape, is_transposed, monkeypatch):
    monkeypatch.setattr(state_dicts, "_CHUNK_BYTES", 4 * 13)
    weight = Int8Weight(*quantize(torch.zeros(shape)), is_transposed)
    given, held = torch.randn(weight.shape), state_dicts.ChunkedStateDict({"w": weight})
    state_dicts.copy(state_dicts.ChunkedStateDict({"w": given}), held)
    expected = dequantize(*quantize(given.mT if is_transposed else given), is_transposed)
    assert torch.equal(state_dicts.fetch(held)["w"], expected) and torch.equal(weight + 0, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [WIDTH, 21, 1])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (2, 3), (50,), (70,)])
def test_every_kernel_gives_plain_torchs_product(dtype, width, rows, monkeypatch):
    monkeypatch.setattr(products, "_CACHED_ELEMENTS", 300)
    monkeypatch.setattr(products, "_MOST_ELEMENTS", 500)
    torch.manual_seed(0)
    plain = nn.Linear(width, 19, dtype=dtype)
    ours = in_8_bits(copy.deepcopy(plain))
    plain.load_state_dict(ours.state_dict())
    near = 16 * torch.finfo(dtype).eps
    x = torch.randn(*rows, width, dtype=dtype)
    assert_same_with_gradients(ours, plain, x, rtol=near, atol=near)
    assert_close(ours.bias.grad, plain.bias.grad, rtol=near, atol=near * 10)


@pytest.mark.parametrize("has_integer_kernel", [False, True])
@pytest.mark.parametrize("outputs", [1, 30])
def test_rows_of_any_size_stay_apart_and_exact(has_integer_kernel, outputs, monkeypatch):
    monkeypatch.setattr(products.compat, "is_int_mm_fast", lambda: has_integer_kernel)
    torch.manual_seed(0)
    values, scale = quantize(torch.randn(outputs, WIDTH))
    x = torch.randn(WIDTH, 6).T * torch.tensor([0, 1e-20, 1, 1, 1e20, torch.nan])[:, None]
    x[2, 0] = 1e4
    found = products.linear(x, values, scale, None)
    expected = x.double() @ dequantize(values, scale).double().T
    assert ((found - expected)[:5].abs() <= 1e-5 * x[:5].double().norm(dim=1, keepdim=True)).all()
    assert found[5].isnan().all()


def test_autocast_and_second_derivatives():
    torch.manual_seed(0)
    plain = nn.Linear(WIDTH, 8)
    ours = in_8_bits(copy.deepcopy(plain))
    plain.load_state_dict(ours.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        for rows in (1, 50, 70):
            assert_same_with_gradients(ours, plain, torch.randn(rows, WIDTH), rtol=0.02, atol=0.02)
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(in_8_bits(nn.Linear(3, 2).double()), x)


def test_one_compiled_graph_serves_any_number_of_rows():
    ours, plain = in_8_bits(Net().eval()), Net().eval()
    plain.load_state_dict(ours.state_dict())
    compiled = torch.compile(ours, backend="aot_eager", dynamic=True, fullgraph=True)
    assert_same_with_gradients(compiled, plain, torch.randn(3, WIDTH), rtol=1e-3, atol=1e-2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(compiled, plain, torch.randn(50, WIDTH), rtol=1e-3, atol=1e-2)


def test_ties_and_parents_that_read_a_weight():
    net = in_8_bits(Net())
    held = {name for name, weight in net.named_parameters() if weight.dtype is torch.int8}
    layers = "first", "block.self_attn.out_proj", "block.linear1", "block.linear2", "adapter"
    assert held == {f"{layer}.weight_int8" for layer in layers}
    assert net.twin.weight_int8 is net.first.weight_int8 and net.head.weight is net.table.weight
    assert list(net.state_dict()) == list(Net().state_dict())
    with pytest.raises(ModuleError, match="writes to a weight that is held in 8 bits"):
        in_8_bits(Shrinking(2, 2))(torch.ones(2))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight[:, :2].zero_(),
        lambda weight: weight.T.split(1)[0].copy_(torch.ones(1, 3)),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: torch.add(weight, 1, out=weight),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_is_lost(write, mode):
    layer = in_8_bits(nn.Linear(4, 3))
    with mode(), pytest.raises(ModuleError, match="writes to a weight that is held in 8 bits"):
        write(layer.weight)


class Showing(nn.Linear):
    def forward(self, x):
        copies = self.weight.double().mul_(2), self.weight.T.contiguous().add_(1)
        lists = torch.tensor(self.weight.tolist()), torch.tensor(self.weight[1].numpy(force=True))
        return [self.weight, self.weight[1:], *self.weight.split(2), *copies, *lists]


class Holding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Showing(WIDTH, 4)

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("placing", [{}, {"device_map": {"layer": "cpu"}}])
def test_a_weight_and_its_views_can_be_read_and_returned(placing):
    spec, plain = spec_of(type=f"{__name__}:Holding", **placing), Holding()
    with hetero.Pipeline(spec, in_process=True) as pipeline, torch.no_grad():
        nn.ModuleDict({"net": plain}).load_state_dict(pipeline.state_dict())
        x = torch.ones(1, WIDTH)
        assert_close(pipeline(x=x)["net"], plain(x))


def test_floats_load_by_every_way_and_what_is_saved_loads_to_the_bit(tmp_path):
    x = torch.randn(3, WIDTH)
    with hetero.Pipeline(spec_of({"seed": 1}, quantize=None), in_process=True) as floats:
        given = floats.state_dict()
        floats.save_checkpoint(tmp_path / "floats")
    save_file(given, path := tmp_path / "floats.safetensors")
    with hetero.Pipeline(spec_of({"weights": str(path)}), in_process=True) as pipeline:
        rounded, answer = pipeline.state_dict(), pipeline(x)["net"]
        assert_close(rounded, given, rtol=0, atol=0.002)
        assert not torch.equal(rounded["net.first.weight"], given["net.first.weight"])
        assert_same_with_gradients(lambda x: pipeline(x)["net"], plain_like(pipeline), x, atol=1e-2)
        pipeline.save_weights(tmp_path / "own.safetensors")
        pipeline.save_checkpoint(tmp_path / "own")
        assert_close(load_file(tmp_path / "own.safetensors"), rounded, rtol=0, atol=0)
        digest = pipeline.digest_of_weights()
        for load, source in [
            (pipeline.load_state_dict, given),
            (pipeline.load_weights, path),
            (pipeline.load_weights, tmp_path / "own.safetensors"),
            (pipeline.load_checkpoint, tmp_path / "floats"),
            (pipeline.load_checkpoint, tmp_path / "own"),
        ]:
            pipeline.load_state_dict({name: weight * 0 for name, weight in given.items()})
            assert pipeline.digest_of_weights() != digest
            load(source)
            assert pipeline.digest_of_weights() == digest
            assert torch.equal(pipeline(x)["net"], answer)
        with pytest.raises(InputError, match="has the value inf"):
            pipeline.load_state_dict(given | {"net.first.weight": torch.ones(WIDTH, WIDTH) / 0})


@pytest.mark.parametrize("field", ["autocast", "dtype"])
def test_in_a_16_bit_type(field):
    torch.manual_seed(0)
    x = torch.randn(3, WIDTH)
    with hetero.Pipeline(spec_of(**{field: "bfloat16"}), in_process=True) as pipeline:
        plain = plain_like(pipeline).to(torch.bfloat16 if field == "dtype" else torch.float32)
        with torch.autocast("cpu", torch.bfloat16, enabled=field == "autocast"):
            expected = plain(x).float()
        assert (pipeline(x)["net"] - expected).norm() < 0.03 * expected.norm()


def test_adapters_train_beside_weights_that_do_not():
    spec = spec_of({"loss": "cost", "optimizer": {"type": "SGD", "args": {"lr": 1e-3}}})
    spec["modules"] = [spec["modules"][0] | {"args": {"adapts": True}}]
    spec["modules"].append({"name": "cost", "type": "L1Cost"})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain, x = plain_like(pipeline, adapts=True), torch.randn(4, WIDTH)
        plain(x).abs().sum().backward()
        torch.optim.SGD(plain.parameters(), lr=1e-3).step()
        pipeline.train_step({"x": x})
        assert_close(plain_like(pipeline).state_dict(), plain.state_dict())


@pytest.mark.parametrize("computes", [False, True])
def test_what_is_trained_is_refused_at_planning(computes):
    with pytest.raises(SpecError, match=r"net\.quantize: the optimizer would train.*frozen: true"):
        hetero.plan(spec_of({"optimizer": "SGD"}, args={"computes": computes}), in_process=True)


@pytest.mark.parametrize("module", [{"type": "ReLU"}, {"type": None, "function": "torch:sigmoid"}])
def test_a_module_with_nothing_to_quantize_is_refused_at_planning(module):
    with pytest.raises(SpecError, match=r"net\.quantize: .* has no Linear or expert weights"):
        hetero.plan(spec_of(**module), in_process=True)


def test_the_plan_counts_a_byte_a_weight():
    spec = spec_of(type="Linear", args={"in_features": WIDTH, "out_features": 10})
    footprint = estimate_footprints(Blueprint(load_spec(spec))).modules["net"]
    assert footprint.weight_bytes == 10 * (WIDTH + 4 + 4)
    assert Blueprint(load_spec(spec)).weight_bytes == 10 * (WIDTH + 1) * 4  # an upload's size


def test_a_partial_build_quantizes_only_what_is_wanted():
    def build():
        torch.manual_seed(0)
        return in_8_bits(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)))

    part = build_partly(build, lambda built: built[1].parameters())
    assert_close(list(part[1].parameters()), list(build()[1].parameters()), rtol=0, atol=0)
    assert not part[0].weight_scale.any()


@pytest.mark.parametrize("part", ["block", "block.linear1", "block.self_attn.out_proj"])
def test_a_device_map(part):
    x = torch.randn(3, WIDTH)
    with hetero.Pipeline(spec_of(), in_process=True) as whole:
        weights = whole.state_dict()
    with hetero.Pipeline(spec_of(device_map={part: "cpu"}), in_process=True) as pipeline:
        assert_close(pipeline.state_dict(), weights, rtol=0, atol=0)
        for _ in range(2):
            plain = plain_like(pipeline)
            assert_same_with_gradients(lambda x: pipeline(x)["net"], plain, x, atol=1e-2)
            pipeline.load_state_dict({name: weight / 2 for name, weight in weights.items()})


@pytest.mark.slow
def test_training_through_it_with_replicas_and_a_lost_worker(ray_cluster):
    linear = {"type": "Linear", "args": {"in_features": WIDTH, "out_features": WIDTH}}
    held = {"quantize": "int8", "frozen": True, "worker": "far"}
    spec = {
        "inputs": {"x": {"shape": [-1, WIDTH]}},
        "modules": [
            {"name": "first", **linear, "inputs": ["x"]},
            {"name": "second", **linear, "inputs": ["first"], **held},
            {"name": "error", "type": "MSELoss", "inputs": ["second", "x"]},
        ],
        "workers": {"far": {"replicas": 2}},
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD", "args": {"lr": 0.5}},
    }
    with hetero.Pipeline(spec) as pipeline:
        pipeline.load_state_dict({k: v * 1.5 for k, v in pipeline.state_dict().items()})
        plain = Oracle(spec, pipeline.state_dict())
        optimizer = plain.optimizer()
        for step in range(3):
            optimizer.zero_grad()
            plain.loss(batch := {"x": torch.randn(8, WIDTH)}).backward()
            optimizer.step()
            pipeline.train_step(batch, 2)
            if step == 0:
                far = next(worker for worker in pipeline.workers() if worker["name"] == "far")
                os.kill(far["pid"], signal.SIGKILL)
        found = pipeline.state_dict()
        assert_close(found, plain.state_dict())
        assert torch.equal(found["second.weight"], plain.second.weight)
