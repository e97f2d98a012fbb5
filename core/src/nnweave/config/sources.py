"""Options from `nnweave.toml` and the environment."""

import tomllib
from typing import Any, get_origin, get_type_hints

from pydantic import create_model
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from nnweave.config.options import CONFIG_FILE, ENV_PREFIX, Options, has_config_file
from nnweave.errors import ConfigError
from nnweave.limits import Limits


def read_sources() -> list[tuple[str, dict[str, Any]]]:
    """Each source's name and raw values, weakest first."""
    return [(f"{CONFIG_FILE}: ", _read_file()), (f"{ENV_PREFIX}*: ", _read_environment())]


def _read_file() -> dict[str, Any]:
    if not has_config_file():
        return {}
    try:
        options = tomllib.loads(CONFIG_FILE.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{CONFIG_FILE}: expected TOML in UTF-8: {error}") from error
    if "cache_dir" in options:
        # A file that came with a download could otherwise point at machine code of its own.
        raise ConfigError(
            f"{CONFIG_FILE}: the cache holds code, so a file cannot set cache_dir; "
            f"set {ENV_PREFIX}CACHE_DIR instead"
        )
    return options


def _read_environment() -> dict[str, Any]:
    """Tables are JSON or nested with `__`; all else stays text until it is validated."""
    shapes: dict[str, Any] = {
        name: (dict if get_origin(hint) is dict or hint is Limits else str, None)
        for name, hint in get_type_hints(Options).items()
    }
    settings = create_model("Settings", __base__=BaseSettings, **shapes)
    try:
        return EnvSettingsSource(
            settings, env_prefix=ENV_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
        )()
    except SettingsError as error:
        raise ConfigError(f"{ENV_PREFIX}*: {error}; expected a JSON object") from error
