"""A Ray that stays on this machine: loopback only, no look-ups, no file in the user's home."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader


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


@contextlib.contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    """Ray's processes die with the thread that enters this. `options` go to `ray.init`."""
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hetero-home-")))
        environment = quiet_environment(home)
        token = {"RAY_AUTH_TOKEN": environment.pop("RAY_AUTH_TOKEN")}
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(_variables(token))
        AuthenticationTokenLoader.instance().reset_cache()
        # Ray read the loopback variable when it was imported, perhaps by the user.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(ray.shutdown, wait_for_processes=True)
        with _variables(environment):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **options)
        yield


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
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
