"""Inference load on an MLP of three workers. Every answer is held against plain PyTorch's."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx
import safetensors.torch
import torch
from torch import Tensor, nn

from tests.server import Server

from .rig import SAFETENSORS, Finding, connection_to, created, linear, none_of

WIDTH = 1024
DISTINCT_REQUESTS = 64
SPEC = {
    "name": "answering",
    "inputs": {"x": {"shape": [-1, 64]}},
    "modules": [
        linear("first", 64, WIDTH, "a"),
        {"name": "bent", "type": "Tanh"},
        linear("second", WIDTH, WIDTH, "b"),
        linear("third", WIDTH, 10, "c"),
    ],
}


@contextlib.contextmanager
def served_mlp(server: Server, seed: int) -> Iterator[tuple[str, nn.Module]]:
    """Its weights are not the spec's own, so a worker that came back fresh would answer wrongly."""
    torch.manual_seed(seed)
    layers = OrderedDict(
        first=nn.Linear(64, WIDTH),
        bent=nn.Tanh(),
        second=nn.Linear(WIDTH, WIDTH),
        third=nn.Linear(WIDTH, 10),
    )
    model = nn.Sequential(layers).requires_grad_(False)
    with created(server, SPEC) as path:
        weights = safetensors.torch.save(model.state_dict())
        server.http.put(f"{path}/weights", content=weights).raise_for_status()
        yield path, model


class Load:
    """`senders` connections. Each sends on being answered, or all keep to `rate` a second."""

    def __init__(
        self,
        server: Server,
        path: str,
        model: nn.Module,
        rows: Sequence[int],
        senders: int,
        rate: float | None = None,
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.first_failure: str | None = None
        self.last_sent = [0.0] * senders  # of each sender's latest request that has ended
        self._server, self._path, self._rate = server, path, rate
        inputs = [
            torch.randn(count, 64) for count in random.Random(0).choices(rows, k=DISTINCT_REQUESTS)
        ]
        self._cases = [(safetensors.torch.save({"x": x}), model(x)) for x in inputs]
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._over = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        started = time.monotonic()
        senders = range(len(self.last_sent))
        with ThreadPoolExecutor(len(senders)) as pool:
            sending = [pool.submit(self._send, sender, started) for sender in senders]
            try:
                yield
            finally:
                self._over.set()
        self.seconds = time.monotonic() - started
        for each in sending:
            each.result()

    def findings(self) -> list[Finding]:
        right = self.outcomes["right"]
        findings = [Finding("right answers", right, "some", right > 0)]
        findings += [none_of(f"{way} requests", self.outcomes[way]) for way in ("failed", "hung")]
        findings.append(none_of("wrong answers", self.outcomes["wrong"]))
        if self.first_failure is not None:
            findings.append(Finding("first failure", self.first_failure))
        return findings

    def _send(self, sender: int, started: float) -> None:
        with connection_to(self._server) as http:
            while True:
                number = next(self._numbers)
                due = started + number / self._rate if self._rate else 0.0
                if self._over.wait(max(0.0, due - time.monotonic())):
                    return
                sent = time.monotonic()
                outcome = self._ask(http, *self._cases[number % DISTINCT_REQUESTS])
                with self._lock:
                    self.outcomes[outcome] += 1
                self.last_sent[sender] = sent

    def _ask(self, http: httpx.Client, body: bytes, expected: Tensor) -> str:
        headers = {"Content-Type": SAFETENSORS, "Accept": SAFETENSORS}
        try:
            response = http.post(f"{self._path}/run", content=body, headers=headers)
        except httpx.TimeoutException:
            return "hung"
        except httpx.TransportError as error:
            return self._failed(repr(error))
        if self._rate and response.status_code == 429 and "Retry-After" in response.headers:
            return "refused"
        if not response.is_success:
            return self._failed(f"{response.status_code} {response.text}")
        (answer,) = safetensors.torch.load(response.content).values()
        is_right = answer.shape == expected.shape and torch.allclose(answer, expected, atol=1e-4)
        return "right" if is_right else "wrong"

    def _failed(self, cause: str) -> str:
        self.first_failure = self.first_failure or cause
        return "failed"
