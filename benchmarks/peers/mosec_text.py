"""mosec with a text model. Usage: python -m peers.mosec_text MODEL COPIES MAX_BATCH PORT"""

import os
import sys
from typing import Any

import mosec
import orjson

from peers.text_models import Plain


class Model(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._plain = Plain(os.environ["TEXT_MODEL"])

    def deserialize(self, data: bytes) -> str:
        return orjson.loads(data)["inputs"]["text"][0]

    def forward(self, data: str | list[str]) -> Any:
        if isinstance(data, list):
            return self._plain(data).tolist()
        return self._plain([data])[0].tolist()

    def serialize(self, data: list[float]) -> bytes:
        return orjson.dumps({"outputs": {"model": [data]}})


def main(model: str, copies: str, max_batch: str, port: str) -> None:
    os.environ["TEXT_MODEL"] = model
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "warning"]
    sys.argv += ["--timeout", "120000"]
    server = mosec.Server()
    server.append_worker(Model, num=int(copies), max_batch_size=int(max_batch), max_wait_time=1)
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
