"""Runs, backwards, training steps, cancels, deadlines and kills, all at once on one pipeline.

The seed fixes every batch and every thread's choices; their interleaving is left to chance. Each
answer must be plain PyTorch's for the weights of some step between its call and its return.
"""

import copy
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import DeadlineError, ModuleError, WorkerLostError
from tests.server import PATIENCE, wait_until

WIDTH = 8
LAYER = {"type": "Linear", "args": {"in_features": WIDTH, "out_features": WIDTH}}
SPEC = {
    "name": "stressed",
    "dtype": "float64",
    "inputs": {"x": {"shape": [-1, WIDTH]}},
    "modules": [
        {"name": "front", **LAYER},
        {"name": "bent", "type": f"{__name__}:Bend"},
        {"name": "middle", "worker": "middle", **LAYER},
        {"name": "back", "device": "cpu", "worker": "cpu", **LAYER},
        {"name": "error", "type": "MSELoss", "inputs": ["back", "x"]},
    ],
    "outputs": ["back", "error"],
    "loss": "error",
    "optimizer": {"type": "Adam", "args": {"lr": 0.01}},
    "workers": {"middle": {"replicas": 2}},
}


class Bend(nn.Module):
    def forward(self, x):
        return x.tanh()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.middle, self.back = (nn.Linear(WIDTH, WIDTH).double() for _ in range(3))

    def forward(self, x):
        return self.back(self.middle(self.front(x).tanh()))


class Stress:
    def __init__(self, pipeline, seed):
        self.pipeline, self.seed = pipeline, seed
        self.outcomes = Counter()
        self.plain = Plain()
        self.plain.load_state_dict(pipeline.state_dict())
        self.optimizer = torch.optim.Adam(self.plain.parameters(), lr=0.01)
        self.versions = [copy.deepcopy(self.plain)]  # by step
        self.answers = []  # the steps that each may be from, with what must hold for one of them
        self.over = threading.Event()

    def run(self, kills, seconds):
        jobs = [self.train, self.infer, self.infer, self.differentiate, self.share_a_forward]
        with ThreadPoolExecutor(len(jobs)) as pool:
            threads = [pool.submit(self.repeat, job, n) for n, job in enumerate(jobs)]
            try:
                self.kill_now_and_then(kills, seconds / (kills + 1), threads)
            finally:
                self.over.set()
        for thread in threads:
            thread.result()
        for first, last, is_right in self.answers:
            assert any(map(is_right, self.versions[first : last + 2]))
        assert self.pipeline.step == len(self.versions) - 1
        assert_close(self.pipeline.state_dict(), self.plain.state_dict())
        return self.outcomes

    def repeat(self, job, number):
        rng = random.Random(f"{self.seed}/{number}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        while not self.over.is_set():
            rows = rng.choice([1, 2, 7, 33, 5000])  # the last goes through shared buffers
            x = torch.randn(rows, WIDTH, generator=generator, dtype=torch.float64)
            self.outcomes[job.__name__, job(rng, x)] += 1
            time.sleep(rng.random() / 50)

    def kill_now_and_then(self, kills, pause, threads):
        rng = random.Random(self.seed)
        for is_last in itertools.chain([False] * kills, [True]):
            step = self.pipeline.step
            wait_until(
                lambda step=step: self.pipeline.step > step + 3 or any(t.done() for t in threads)
            )
            time.sleep(pause * rng.uniform(0.5, 1.5))
            if not is_last:
                wait_until(lambda: self.pipeline.state == "ready")
                os.kill(rng.choice(self.pipeline.workers())["pid"], signal.SIGKILL)
                wait_until(lambda: self.pipeline.state != "ready")

    def expect(self, first_step, is_right):
        self.answers.append((first_step, self.pipeline.step, is_right))

    def train(self, rng, x):
        timeout = rng.choice([None] * 9 + [rng.random() / 100])
        try:
            result = self.pipeline.train_step({"x": x}, rng.randint(1, 5), timeout=timeout)
        except DeadlineError:
            assert timeout is not None
            return "late"
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.plain(x), x)
        loss.backward()
        self.optimizer.step()
        self.versions.append(copy.deepcopy(self.plain))
        assert_close(result["loss"], loss.item())
        return "done"

    def infer(self, rng, x):
        step, timeout = self.pipeline.step, rng.choice([None, None, rng.random() / 100])
        future = self.pipeline.submit({"x": x}, outputs=["back"], timeout=timeout)
        if rng.random() < 0.3:
            time.sleep(rng.random() / 500)
            if future.cancel():
                return "cancelled"
        if timeout is not None and isinstance(future.exception(PATIENCE), DeadlineError):
            return "late"
        x, y = x[-4:].clone(), future.result(PATIENCE)["back"][-4:].clone()
        self.expect(step, lambda plain: torch.allclose(plain(x), y))
        return "done"

    def differentiate(self, rng, x):
        step, x = self.pipeline.step, x[:33].clone()
        _, found = self.pipeline.submit_gradients({"x": x}, "error", ["x"]).result(PATIENCE)

        def is_right(plain):
            own = x.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(nn.functional.mse_loss(plain(own), own), own)
            return torch.allclose(gradient, found["x"])

        self.expect(step, is_right)
        return "done"

    def share_a_forward(self, rng, x):
        step, x = self.pipeline.step, x[:33].clone().requires_grad_()
        y = self.pipeline.compute({"x": x}, ["back"])["back"]

        def gradient(of, scale):
            return torch.autograd.grad(of, x, torch.full_like(of, scale), retain_graph=True)[0]

        def backward(scale):
            try:
                found = gradient(y, scale)
            except WorkerLostError:
                return "lost"
            except ModuleError as error:  # a step came in between, which torch refuses too
                assert "modified by an inplace operation" in str(error)
                return "stale"
            self.expect(step, lambda plain: torch.allclose(gradient(plain(x), scale), found))
            return "done"

        with ThreadPoolExecutor(3) as pool:
            return min(pool.map(backward, [1.0, 10.0, 100.0]))


def stress(seed, kills, seconds, **options):
    """How often each kind of call had each outcome."""
    with hetero.Pipeline(SPEC, timeout=PATIENCE, retry=True, **options) as pipeline:
        outcomes = Stress(pipeline, seed).run(kills, seconds)
        assert pipeline.statistics().restarts == kills
    return outcomes
