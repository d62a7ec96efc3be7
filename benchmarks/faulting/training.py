"""Kills of workers and of the server during REST training, against an undisturbed run."""

import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx
import psutil
import safetensors.torch
import torch

from tests.server import PATIENCE, Server, is_running, wait_until

from .rig import Finding, connection_to, created, end_all, linear, none_of, workers_of

STEPS_BETWEEN_KILLS = (3, 30)
WORTH_A_RETRY = (429, 503, 504)
SPEC = {
    "name": "learning",
    "inputs": {"x": {"shape": [-1, 16]}, "y": {"shape": [-1, 4]}},
    "modules": [
        linear("first", 16, 64, "a") | {"inputs": ["x"]},
        {"name": "first_norm", "type": "BatchNorm1d", "args": {"num_features": 64}},
        {"name": "first_bent", "type": "ReLU"},
        {"name": "first_dropout", "type": "Dropout", "args": {"p": 0.3}},
        linear("second", 64, 64, "b"),
        {"name": "second_norm", "type": "BatchNorm1d", "args": {"num_features": 64}},
        {"name": "second_dropout", "type": "Dropout", "args": {"p": 0.1}},
        linear("third", 64, 4, "b"),
        {"name": "error", "type": "MSELoss", "inputs": ["third", "y"]},
    ],
    "loss": {"error": 1.0},
    "optimizer": {
        "type": "Adam",
        "args": {"lr": 0.003},
        "clip_norm": 1.0,
        "allow_inexact_micro_batches": True,
    },
}


class Trainer:
    """A client that sends each batch, under its own key, until it is acknowledged."""

    def __init__(self, server: Server, path: str, seed: int) -> None:
        self.answers: list[dict[str, Any]] = []
        self.retries = 0
        self.over = threading.Event()
        self._server, self._path = server, path
        self._generator = torch.Generator().manual_seed(seed)

    def train(self, steps: int | None = None) -> None:
        with connection_to(self._server) as http:
            while len(self.answers) != steps and not self.over.is_set():
                x = torch.randn(24, 16, generator=self._generator)
                inputs = {"x": x.tolist(), "y": x[:, :4].sin().tolist()}
                self.answers.append(self._insist(http, {"inputs": inputs, "micro_batches": 3}))

    def weights(self) -> dict[str, bytes]:
        response = self._server.http.get(f"{self._path}/weights").raise_for_status()
        tensors = safetensors.torch.load(response.content)
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}

    def _insist(self, http: httpx.Client, body: dict[str, Any]) -> dict[str, Any]:
        headers = {"Idempotency-Key": f"batch-{len(self.answers)}"}
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                response = http.post(f"{self._path}/train", json=body, headers=headers)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                pass  # the server is down
            else:
                if response.is_success:
                    return response.json()
                if response.status_code not in WORTH_A_RETRY:
                    raise RuntimeError(f"{headers}: {response.status_code} {response.text}")
            self.retries += 1
            time.sleep(0.1)
        raise TimeoutError(f"{headers} was not acknowledged in {PATIENCE} s")


def kill_during_training(server: Server, kills: int, seed: int) -> list[Finding]:
    chance = random.Random(seed)
    hits_server = [number % 3 == 0 for number in range(kills)]
    chance.shuffle(hits_server)
    orphaned_workers: list[psutil.Process] = []
    orphans: list[psutil.Process] = []
    with created(server, SPEC) as path, ThreadPoolExecutor(1) as pool:
        disturbed = Trainer(server, path, seed)
        training = pool.submit(disturbed.train)
        try:
            for is_server in hits_server:
                _await_steps(disturbed, training, chance.randint(*STEPS_BETWEEN_KILLS))
                workers = list(workers_of(server, path).values())
                time.sleep(chance.uniform(0, 0.05))
                if is_server:
                    orphaned_workers += workers
                    orphans += server.descendants()
                    server.kill()
                    server.start()
                else:
                    chance.choice(workers).kill()
            _await_steps(disturbed, training, STEPS_BETWEEN_KILLS[0])
        finally:
            disturbed.over.set()
        training.result()
        weights = disturbed.weights()
    with created(server, SPEC) as path:
        calm = Trainer(server, path, seed)
        calm.train(len(disturbed.answers))
        expected = calm.weights()
    surviving_workers = sum(map(is_running, orphaned_workers))
    end_all(orphans)  # Ray's agents take a minute to notice that they are alone
    pairs = zip(disturbed.answers, calm.answers, strict=True)
    return [
        Finding("servers killed", sum(hits_server)),
        Finding("workers killed", kills - sum(hits_server)),
        Finding("steps acknowledged", len(disturbed.answers)),
        Finding("attempts repeated", disturbed.retries),
        none_of("answers with another step or loss", sum(ours != its for ours, its in pairs)),
        Finding("weights and buffers compared", len(expected), "some", bool(expected)),
        none_of("of those, with other bits", sum(weights[n] != expected[n] for n in expected)),
        none_of("workers that outlived their server", surviving_workers),
    ]


def _await_steps(trainer: Trainer, training: Future[None], count: int) -> None:
    goal = len(trainer.answers) + count
    wait_until(lambda: len(trainer.answers) >= goal or training.done())
    if training.done():
        training.result()
