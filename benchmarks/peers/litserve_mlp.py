"""LitServe with the whole MLP in one inference process.

Usage: python -m peers.litserve_mlp default|fast MAX_BATCH BATCH_SECONDS PORT
"""

import sys
from typing import Annotated

import litserve
import numpy as np
from fastapi import Depends, Request, Response

from peers.mlp import build_mlp, decode_rows, encode_logits, run_stage, split_like


async def read_body(request: Request) -> tuple[bytes, str]:
    return await request.body(), request.headers["content-type"]


class MLP(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.mlp = build_mlp()

    def decode_request(
        self, request: Annotated[tuple, Depends(read_body)], context: dict
    ) -> np.ndarray:
        body, context["media_type"] = request
        return decode_rows(body, context["media_type"])

    def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs

    def predict(self, x: np.ndarray | list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
        if isinstance(x, list):
            return split_like(run_stage(self.mlp, np.concatenate(x)), x)
        return run_stage(self.mlp, x)

    def unbatch(self, output: list[np.ndarray]) -> list[np.ndarray]:
        return output

    def encode_response(self, output: np.ndarray, context: dict) -> Response:
        media_type = context["media_type"]
        return Response(encode_logits(output, media_type), media_type=media_type)


def main(queue: str, max_batch: str, batch_seconds: str, port: str) -> None:
    api = MLP(max_batch_size=int(max_batch), batch_timeout=float(batch_seconds))
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=queue == "fast")
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False, access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
