"""A Ray that stays on this machine: loopback only, no look-ups, no file in the user's home."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from hetero.actors import compat
from hetero.actors.sweeper import sweeping_after
from hetero.scratch import scratch_folder

_LONGEST_PARENT = 22  # Ray's sockets lie 85 characters deeper, and a socket's path ends at 107

_DEFAULTS = {
    # Ray would kill workers whenever other programs fill the machine. Leave that to the kernel.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",  # there is no dashboard to show them
}


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables under which a Ray head contacts no other host. It prepares `home`."""
    # A head asks three cloud metadata addresses where it runs, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages in the real home stay importable
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


def session_folder() -> contextlib.AbstractContextManager[Path]:
    """A private folder for Ray's sockets and logs, with a path short enough for the sockets."""
    parents = [os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), "/tmp"]
    parent = next(Path(path) for path in parents if path and len(path) <= _LONGEST_PARENT)
    return scratch_folder("hetero-ray-", parent)


@contextlib.contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    """Ray's processes die with the thread that enters this. `options` go to `ray.init`."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(session_folder())
        environment = {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
        environment |= quiet_environment(folder)
        stack.callback(compat.forget_cached_token)
        stack.enter_context(_variables({"RAY_AUTH_TOKEN": environment.pop("RAY_AUTH_TOKEN")}))
        compat.forget_cached_token()
        stack.enter_context(compat.staying_on_loopback())
        after_shutdown = stack.enter_context(contextlib.ExitStack())
        stack.callback(ray.shutdown, wait_for_processes=True)
        with (
            _variables(environment),
            compat.without_idle_services(),
            compat.without_dashboard_agent(),
        ):
            compat.init_local(
                folder, include_dashboard=False, logging_level=logging.ERROR, **options
            )
        after_shutdown.enter_context(sweeping_after(compat.raylet_pid()))
        yield


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables. Unlike `patch.dict`, it restores only these afterwards."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
