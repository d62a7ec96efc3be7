import inspect
from dataclasses import fields

import pytest

from hetero.cli.init import ModelFlags
from hetero.cli.serve import serve
from hetero.errors import SpecError
from hetero.service.settings import Settings, read_settings
from tests.server import ROOT

SECRETS = {"token", "ssl_keyfile_password"}


def test_a_flag_wins_over_a_variable(monkeypatch):
    monkeypatch.setenv("HETERO_MAX_QUEUE", "5")
    monkeypatch.setenv("HETERO_PORT", "5")
    monkeypatch.setenv("HETERO_ALLOW_IMPORT", "mine, ours.models")
    settings = read_settings(port=0, max_queue=None, allow_import=[])
    assert (settings.port, settings.max_queue) == (0, 5)
    assert settings.allow_import == ["mine", "ours.models"]


def test_a_wrong_value_is_named_as_it_was_given(monkeypatch, tmp_path):
    with pytest.raises(SpecError, match=r"--allow-folder cannot be .*absent"):
        read_settings(allow_folder=[tmp_path / "absent"])
    monkeypatch.setenv("HETERO_DEADLINE", "soon")
    with pytest.raises(SpecError, match="HETERO_DEADLINE cannot be 'soon'"):
        read_settings()


def test_every_setting_but_a_secret_has_a_flag_that_the_manual_names():
    flags = inspect.signature(serve).parameters.keys() - {"specs", "weights"}
    flags -= {flag.name for flag in fields(ModelFlags)}
    assert flags == Settings.model_fields.keys() - SECRETS
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("reference.md", "security.md"))
    assert [flag for flag in flags if f"--{flag.replace('_', '-')}" not in manual] == []
