"""A process holds no more than its share while it loads, also where experts must be stacked."""

import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hetero.modules.construction.lazy_reading import reading_lazily
from tests.experts.architectures import tiny

PEAK = """
import sys
from functools import partial
from hetero.modules import build, resolve
from hetero.modules.construction.lazy_reading import reading_lazily
from hetero.modules.construction.partial import build_partly
from hetero.modules.hf.model import empty_model
from hetero.modules.int8.layers import quantized
from hetero.spec import load_spec

def megabytes(key):
    return int(open("/proc/self/status").read().split(key)[1].split()[0]) >> 10

def growth(folder, layers, **fields):
    module = {"name": "m", "type": "hf.Model", "args": {"name": folder}, **fields}
    spec = load_spec({"inputs": {"x": {}}, "modules": [module]})
    (module,) = spec.modules
    make = lambda: quantized(build(module, resolve(module), seed=0, dtype="float32"), module, spec)
    open("/proc/self/clear_refs", "w").write("5")
    before = megabytes("VmRSS:")
    with reading_lazily():
        built = build_partly(make, lambda built: built.model.model.layers[:layers].parameters())
    return megabytes("VmHWM:") - before

growth(sys.argv[1], 0)
print(growth(sys.argv[1], 0), growth(sys.argv[1], 4), growth(sys.argv[1], 16, quantize="int8"))
"""


@pytest.mark.slow
def test_the_peak_is_a_share_and_a_layer_or_two(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    tiny("MixtralForCausalLM", **sizes).save_pretrained(tmp_path)  # 24 MiB of experts a layer
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert any(".experts.7.w1." in key for key in file.keys())  # noqa: SIM118
    done = subprocess.run([sys.executable, "-c", PEAK, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    of_none, of_a_quarter, of_all_in_8_bits = map(int, done.stdout.split())
    assert of_none < 48
    assert 96 <= of_a_quarter < 96 + 64
    assert of_all_in_8_bits < 96 + 96


def test_a_copy_has_the_values_of_the_moment_at_which_it_was_made(tmp_path):
    saved = torch.randn(64, 64)
    save_file({"w": saved}, tmp_path / "file")
    with reading_lazily(), safe_open(tmp_path / "file", "pt") as file:
        weight = file.get_slice("w")[...]
        stacked = torch.stack([weight, weight.T])
        joined, wide, by_numpy = torch.cat([stacked, stacked], 1), weight.double(), weight.clone()
        assert torch.equal(torch.from_numpy(by_numpy.numpy()), saved)
        stacked[0].zero_()
        unread = weight.clone()
        weight.mul_(2)
        assert weight.sum() == (2 * saved).sum()  # a read must not let the changed pages go
        late = weight.clone()
    expected = torch.stack([saved, saved.T])
    assert torch.equal(joined, torch.cat([expected, expected], 1))
    assert not stacked[0].any() and torch.equal(stacked[1], saved.T)
    assert torch.equal(wide, saved.double()) and torch.equal(unread, saved)
    assert torch.equal(weight, 2 * saved) and torch.equal(late, 2 * saved)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_copies_of_copies_have_each_steps_rounding_and_order(tmp_path, dim):
    def joined(weight):
        rounded = torch.stack([weight.bfloat16(), weight.T.bfloat16()], dim)
        stacked = torch.stack([weight, weight.T], dim)
        turned = weight.clone().T
        return [
            torch.cat([rounded, stacked], dim),
            torch.cat([stacked, stacked], dim).half().double(),
            torch.cat([turned, weight.clone()[:, :], weight.clone().view(torch.int32)], dim),
            torch.cat([weight.clone()[1:], weight.T.clone()[1:], weight[1:]], dim),
        ]

    saved = torch.randn(64, 64)
    save_file({"w": saved}, tmp_path / "file")
    with reading_lazily(), safe_open(tmp_path / "file", "pt") as file:
        found = joined(file.get_slice("w")[...])
    torch.testing.assert_close(found, joined(saved), rtol=0, atol=0)
