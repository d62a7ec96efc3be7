"""Try the Dockerfile where there is no Docker: its install steps, then its entry point.

The stages of one target are replayed under a temporary folder that stands for the image's root,
with this Python in the place of the base image's. Steps that set up the operating system are
left out. The default command then serves the digits example to one request. It downloads packages
and takes minutes.

    python deploy/rehearse_image.py cpu [TORCH_INDEX=...]
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

REPOSITORY = Path(__file__).resolve().parent.parent
IMAGE_PATH = re.compile(r"/opt/hetero|/opt/source|/home/hetero|/var/lib/hetero")
NEEDS_A_REAL_IMAGE = re.compile(r"apt-get|useradd|/etc/")
START_SECONDS = 300


def instructions_for(target: str) -> list[tuple[str, str]]:
    """The keyword and the rest of each line in the target's stage and those that it builds on."""
    stages: dict[str, list[tuple[str, str]]] = {}
    stage: list[tuple[str, str]] = []
    for line in (REPOSITORY / "deploy/Dockerfile").read_text().splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, []))
        elif keyword.isupper():
            stage.append((keyword, rest))
    return stages[target]


class Rehearsal:
    def __init__(self, root: Path, build_arguments: dict[str, str]) -> None:
        self.root = root
        self.home = root / "home/hetero"
        self.home.mkdir(parents=True)
        self.environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"}
        self.environment["PATH"] = os.pathsep.join([f"{sys.base_prefix}/bin", os.defpath])
        self.build_arguments = build_arguments
        self.command: dict[str, list[str]] = {}

    def follow(self, keyword: str, rest: str) -> None:
        if keyword == "RUN" and NEEDS_A_REAL_IMAGE.search(rest):
            print("left out:", keyword, rest, flush=True)
            return
        print(keyword, rest, flush=True)
        rest = IMAGE_PATH.sub(lambda path: f"{self.root}{path[0]}", rest)
        if keyword in ("ENV", "ARG"):
            for name, _, value in (pair.partition("=") for pair in rest.split()):
                value = value.replace("$PATH", self.environment["PATH"])
                self.environment[name] = self.build_arguments.get(name, value)
        elif keyword == "RUN":
            subprocess.run(rest, shell=True, check=True, cwd=self.home, env=self.environment)
        elif keyword == "COPY":
            *sources, destination = rest.split()
            Path(destination).mkdir(parents=True, exist_ok=True)
            for source in (REPOSITORY / name for name in sources):
                if source.is_dir():
                    shutil.copytree(source, destination, dirs_exist_ok=True)
                else:
                    shutil.copy(source, destination)
        elif keyword in ("ENTRYPOINT", "CMD"):
            self.command[keyword] = json.loads(rest)

    def serve_one_request(self) -> None:
        """The image's own command, but on a free port of loopback."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        token = secrets.token_hex(16)
        command = [*self.command["ENTRYPOINT"], *self.command["CMD"], "examples/digits.yaml"]
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=self.home,
            env=self.environment | {"HOME": str(self.home), "HETERO_TOKEN": token},
        )
        try:
            answer = post_when_listening(server, port, token)
        finally:
            server.terminate()
            status = server.wait()
        print("The entry point answered", answer.text, "and exited with status", status)
        sys.exit(0 if answer.is_success and status == 0 else 1)


def post_when_listening(server: subprocess.Popen[bytes], port: int, token: str) -> httpx.Response:
    give_up = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < give_up:
        try:
            return httpx.post(
                f"http://127.0.0.1:{port}/v1/pipelines/digits/run",
                json={"inputs": {"pixels": [[8] * 64]}},
                headers={"Authorization": f"Bearer {token}"},
                timeout=60,
                trust_env=False,
            )
        except httpx.ConnectError:
            time.sleep(0.5)
    sys.exit("The entry point never listened.")


def main(target: str = "cpu", *build_arguments: str) -> None:
    with tempfile.TemporaryDirectory(prefix="hetero-image-") as root:
        rehearsal = Rehearsal(Path(root), dict(pair.split("=", 1) for pair in build_arguments))
        for keyword, rest in instructions_for(target):
            rehearsal.follow(keyword, rest)
        rehearsal.serve_one_request()


if __name__ == "__main__":
    main(*sys.argv[1:])
