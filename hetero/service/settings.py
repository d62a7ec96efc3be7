"""What an operator can set. Each field `x_y` is also the variable HETERO_X_Y."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    DirectoryPath,
    Field,
    FilePath,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from hetero.errors import SpecError

MIB = 2**20
GIB = 2**30
SMALL_BYTES = 64 * 1024
"""Up to here, the event loop does the work itself: handing it to a thread would cost more."""
HIGHEST_MAX_DEPTH = 200

_SECRETS = ("token", "ssl_keyfile_password")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HETERO_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    state_dir: Path | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["json", "text"] = "json"

    address: str | None = None
    fallback: Literal["cpu"] | None = None
    wait_for_nodes: NonNegativeFloat = 0.0
    in_process: bool = False

    token: SecretStr | None = None
    allow_no_token: bool = False
    allow_host: Annotated[list[str], NoDecode] = []
    allow_import: Annotated[list[str], NoDecode] = []
    allow_folder: Annotated[list[DirectoryPath], NoDecode] = []
    allow_hub: bool = False
    allow_compile: bool = False
    read_only: bool = False
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None
    ssl_keyfile_password: SecretStr | None = None

    max_body_bytes: PositiveInt = 128 * MIB
    max_buffered_bytes: PositiveInt = 2 * GIB
    max_spec_bytes: PositiveInt = MIB // 4
    max_depth: Annotated[int, Field(ge=8, le=HIGHEST_MAX_DEPTH)] = 32
    max_aliases: PositiveInt = 100
    max_modules: PositiveInt = 1000
    max_layers: PositiveInt = 128
    max_workers: PositiveInt = 32
    max_pipelines: PositiveInt = 32
    max_weight_bytes: PositiveInt = 8 * GIB
    max_result_bytes: PositiveInt = GIB
    max_texts: PositiveInt = 2048
    max_queue: PositiveInt = 256
    deadline: PositiveFloat = 60.0

    @field_validator("allow_host", "allow_import", "allow_folder", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        return value

    @field_validator("token")
    @classmethod
    def _fit_for_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        """A token from a file often ends with a line break, which no client could send."""
        if token is None or not token.get_secret_value():
            return None
        text = token.get_secret_value().strip()
        if not text or any(character in text for character in "\r\n"):
            raise ValueError("no request could carry it; use one line of visible characters")
        return SecretStr(text)


def read_settings(**flags: Any) -> Settings:
    """Flags that were given win over the environment."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        source = f"--{name.replace('_', '-')}" if name in given else f"HETERO_{name.upper()}"
        value = "used" if name in _SECRETS else f"'{problem['input']}'"
        raise SpecError(f"{source} cannot be {value}: {problem['msg']}") from None
