"""Models whose forward writes to weights or keeps activations, beside the plain model."""

import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero


class Writer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.student = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.teacher = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
        self.teacher.load_state_dict(
            self.student.state_dict()
        )  # so a first average changes nothing
        self.student.register_buffer("count", torch.zeros(()))
        if how.startswith("spectral"):
            nn.utils.spectral_norm(self.student[0])
        if how == "spectral, hooked":  # and so the part's forward runs where the model's does
            self.student[0].register_forward_hook(lambda *_: None)

    def forward(self, x):
        old, new = self.teacher[0].weight, self.student[0].weight
        with torch.no_grad():
            if self.how == "average":
                old.lerp_(new, 0.3)
            elif self.how == "foreach":
                torch._foreach_add_([old], 0.1)
            elif self.how == "data":
                old.data = old.data * 0.9
            elif self.how == "copy":
                old.copy_(old + 0.1)
            elif self.how == "steps":
                self.student.count += 1
            elif self.how == "rows":
                self.student.count += len(x)
                old.requires_grad_(False)
        return self.student(x) + self.teacher(x)


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)


class Recorder:
    def __call__(self, module, args, result):
        self.kept = result


class Keepers(nn.Module):
    """The input's first value says how a hook keeps an activation across the part's call."""

    def __init__(self):
        super().__init__()
        self.taps, self.part = nn.ModuleList(nn.Tanh() for _ in range(4)), Slow(4, 4)
        in_closure, in_partial, in_cell, recorder = {}, {}, None, Recorder()

        def rebind(module, args, result):
            nonlocal in_cell
            in_cell = result

        self.taps[0].register_forward_hook(lambda *call: in_closure.update(kept=call[2]))
        self.taps[1].register_forward_hook(partial(lambda to, *c: to.update(kept=c[2]), in_partial))
        self.taps[2].register_forward_hook(rebind)
        self.taps[3].register_forward_hook(recorder)
        self.read = lambda: [
            *(in_closure.get("kept"), in_partial.get("kept"), in_cell, vars(recorder).get("kept"))
        ]

    def forward(self, x):
        self.taps[way := int(x[0, 0])](x)
        return self.part(x) + self.read()[way]


def spec_of(kind, device_map, **args):
    model = {"name": "model", "type": f"{__name__}:{kind}", "args": args, "device_map": device_map}
    return {"fallback": "cpu", "inputs": {"x": {"shape": [-1, 4]}}, "modules": [model]}


def plain_copy(pipeline, model):
    nn.ModuleDict({"model": model}).load_state_dict(pipeline.state_dict())
    return model


def check_steps(how, device_map, in_process):
    spec = spec_of("Writer", device_map, how=how)
    spec["modules"].append({"name": "cost", "type": "L1Cost"})
    spec |= {"loss": "cost", "optimizer": {"type": "SGD", "args": {"lr": 0.01}}}
    with hetero.Pipeline(spec, in_process=in_process) as pipeline:
        plain = plain_copy(pipeline, Writer(how))
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
        for x in torch.randn(3, 16, 4, generator=torch.Generator().manual_seed(0)):
            result = pipeline.train_step({"x": x}, micro_batches=4)
            assert "note" in result
            optimizer.zero_grad()
            plain(x).abs().sum().backward()
            optimizer.step()
        assert_close(dict(pipeline.state_dict()), dict(plain.state_dict(prefix="model.")))


@pytest.mark.parametrize("device_map", [None, {"student": "cuda", "teacher": "cpu"}])
@pytest.mark.parametrize(
    "how", ["spectral", "spectral, hooked", "average", "foreach", "data", "copy", "steps", "rows"]
)
def test_a_forward_writes_to_its_weights_once_a_step(how, device_map):
    check_steps(how, device_map, in_process=True)


def test_a_trials_writes_to_another_process_are_undone(ray_cluster):
    check_steps("average", {"teacher": "cpu"}, in_process=False)


def test_what_a_hook_keeps_is_not_overwritten_by_another_batch(ray_cluster):
    with hetero.Pipeline(spec_of("Keepers", {"part": "cpu"})) as pipeline:
        plain = plain_copy(pipeline, Keepers())
        for way in range(4):
            batches = torch.randn(6, 2, 4)
            batches[:, 0, 0] = way
            for x, result in zip(batches, pipeline.map({"x": x} for x in batches), strict=True):
                assert_close(result["model"], plain(x))
