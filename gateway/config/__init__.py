"""The config file: its models, and reading it with errors that point at the line."""

from gateway.config.loader import load_config, parse_section
from gateway.config.models import BackendConfig, Config, KeyConfig, KeyRights, ModelConfig, ServerConfig

__all__ = [
    "BackendConfig",
    "Config",
    "KeyConfig",
    "KeyRights",
    "ModelConfig",
    "ServerConfig",
    "load_config",
    "parse_section",
]
