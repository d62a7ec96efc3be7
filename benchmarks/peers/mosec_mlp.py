"""mosec with the MLP in three worker processes, or whole in one.

Usage: python -m peers.mosec_mlp STAGES MAX_BATCH WAIT_MS PORT
"""

import sys

import mosec
import numpy as np
from torch import nn

from peers.mlp import (
    BINARY,
    JSON,
    build_mlp,
    build_stages,
    decode_rows,
    encode_logits,
    run_stage,
    split_like,
)

Request = tuple[np.ndarray, str]
"""Its rows, and its media type."""


class Whole(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.layers = self.build()

    def build(self) -> nn.Module:
        return build_mlp()

    def deserialize(self, data: bytes) -> Request:
        media_type = JSON if data.startswith(b'{"inputs"') else BINARY  # a worker sees no header
        return decode_rows(data, media_type), media_type

    def forward(self, data: Request | list[Request]) -> Request | list[Request]:
        if not isinstance(data, list):
            return run_stage(self.layers, data[0]), data[1]
        parts = [rows for rows, _ in data]
        results = split_like(run_stage(self.layers, np.concatenate(parts)), parts)
        return [(rows, media_type) for rows, (_, media_type) in zip(results, data, strict=True)]

    def serialize(self, data: Request) -> bytes:
        return encode_logits(*data)

    # Between stages: bare bytes, which is quicker than mosec's default of pickle.

    def serialize_ipc(self, data: Request) -> bytes:
        rows, media_type = data
        return (b"json" if media_type == JSON else b"bare") + rows.tobytes()

    def deserialize_ipc(self, data: bytes) -> Request:
        rows = np.frombuffer(data, np.float32, offset=4).reshape(-1, self.layers[0].in_features)
        return rows, JSON if data.startswith(b"json") else BINARY


class First(Whole):
    def build(self) -> nn.Module:
        return build_stages()[0]


class Second(Whole):
    def build(self) -> nn.Module:
        return build_stages()[1]


class Third(Whole):
    def build(self) -> nn.Module:
        return build_stages()[2]


def main(stages: str, max_batch: str, wait_ms: str, port: str) -> None:
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "warning"]
    sys.argv += ["--timeout", "60000", "--max-request-size", str(64 << 20)]
    server = mosec.Server()
    for worker in (First, Second, Third) if stages == "3" else (Whole,):
        server.append_worker(worker, max_batch_size=int(max_batch), max_wait_time=int(wait_ms))
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
