"""An engine behind mosec. Usage: python -m peers.mosec_engine MODEL SETTING FOLDER PORT"""

import json
import os
import sys
from pathlib import Path

import mosec
import orjson

from peers.engines import MODELS, Setting, load


class Engine(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        model, setting, folder = json.loads(os.environ["ENGINE"])
        self._compute = load(MODELS[model], Setting(*setting), Path(folder))[0]

    def deserialize(self, data: bytes) -> str:
        return orjson.loads(data)["inputs"]["text"][0]

    def forward(self, data: str | list[str]) -> list:
        if isinstance(data, list):
            return self._compute(data).tolist()
        return self._compute([data])[0].tolist()

    def serialize(self, data: list[float]) -> bytes:
        return orjson.dumps({"outputs": {"model": [data]}})


def main(model: str, written: str, folder: str, port: str) -> None:
    setting = Setting(*json.loads(written))
    os.environ["ENGINE"] = json.dumps([model, setting, folder])
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "warning"]
    sys.argv += ["--timeout", "120000"]
    server = mosec.Server()
    server.append_worker(Engine, num=setting.copies, max_batch_size=setting.batch, max_wait_time=1)
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
