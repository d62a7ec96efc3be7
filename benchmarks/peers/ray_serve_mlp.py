"""Ray Serve with the MLP on three deployments, the first of which takes the HTTP requests.

Usage: python -m peers.ray_serve_mlp PORT. The path of a request chooses how it is batched.
"""

import sys

import numpy as np
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response

from hetero.actors.cluster import connect
from peers.mlp import (
    HALF_BATCH,
    MAX_BATCH,
    build_stages,
    decode_rows,
    encode_logits,
    run_stage,
    split_like,
)
from peers.process import WORKER_CPUS, wait_to_be_ended

LARGE_BYTES = 1 << 20
"""From this size, values go through the object store: gRPC between deployments stops at 4 MiB."""

QUIET = {"enable_access_log": False, "log_level": "WARNING"}
deployment = serve.deployment(
    max_ongoing_requests=256, ray_actor_options={"num_cpus": WORKER_CPUS}, logging_config=QUIET
)


@deployment
class LaterStage:
    def __init__(self, index: int) -> None:
        self.stage = build_stages()[index]

    async def __call__(self, rows: np.ndarray) -> np.ndarray:
        return run_stage(self.stage, rows)


@deployment
class FirstStage:
    """Batches once, at the door, so that a whole batch costs two calls between deployments."""

    def __init__(self, second: DeploymentHandle, third: DeploymentHandle) -> None:
        self.stage, self.second, self.third = build_stages()[0], second, third
        self.by_path = {
            "/predict": self.run_stages,
            "/batch": self.batch_at_once,
            "/batch-and-wait": self.batch_after_waiting,
            "/batch-in-halves": self.batch_in_halves,
        }

    async def __call__(self, request: Request) -> Response:
        run, media_type = self.by_path[request.scope["path"]], request.headers["content-type"]
        logits = await run(decode_rows(await request.body(), media_type))
        return Response(encode_logits(logits, media_type), media_type=media_type)

    async def run_stages(self, rows: np.ndarray) -> np.ndarray:
        hidden = run_stage(self.stage, rows)
        if hidden.nbytes < LARGE_BYTES:
            return await self.third.remote(await self.second.remote(hidden))
        second, third = (handle.options(_by_reference=True) for handle in (self.second, self.third))
        return await third.remote(second.remote(hidden))

    async def run_merged(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        return split_like(await self.run_stages(np.concatenate(requests)), requests)

    @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=0)
    async def batch_at_once(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        return await self.run_merged(requests)

    @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=0.01)
    async def batch_after_waiting(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        return await self.run_merged(requests)

    @serve.batch(max_batch_size=HALF_BATCH, batch_wait_timeout_s=0.01, max_concurrent_batches=2)
    async def batch_in_halves(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        return await self.run_merged(requests)


def main(port: str) -> None:
    with connect():
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)}, logging_config=QUIET)
        later = [LaterStage.options(name=f"stage-{index}").bind(index) for index in (1, 2)]
        serve.run(FirstStage.bind(*later))
        wait_to_be_ended()


if __name__ == "__main__":
    main(*sys.argv[1:])
