"""Drives a server with wrk."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

WRK_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[%s]==]

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format("[%%d, %%d, %%d, %%d, %%d]\\n",
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


@dataclass(frozen=True)
class Load:
    requests_per_second: float
    median_ms: float
    p99_ms: float


def drive(url: str, body: bytes, connections: int, seconds: int) -> Load:
    """Post `body` for `seconds`. A single failed request is an error."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "post.lua")
        script.write_text(WRK_SCRIPT % body.decode())
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        printed = subprocess.check_output([*command, "-s", script, url], text=True)
    requests, microseconds, median, p99, failures = json.loads(printed.splitlines()[-1])
    if failures:
        raise RuntimeError(f"{failures} of {requests} requests to {url} failed")
    return Load(requests / microseconds * 1e6, median / 1000, p99 / 1000)
