"""`gateway keys`. They are kept in the state folder, so a running gateway sees each change within a second."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gateway.cli.errors import fail, plain_errors

if TYPE_CHECKING:
    from gateway.state.settings import Settings

commands = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)


@contextmanager
def _settings() -> Iterator["Settings"]:
    import asyncio

    from engines.paths import state_dir
    from gateway.state.settings import Settings
    from gateway.state.sqlite import SqliteStore

    with plain_errors(), closing(SqliteStore(state_dir())) as store:
        yield asyncio.run(Settings.read(store))


@commands.command()
def create(
    name: Annotated[str, typer.Argument(help="Shown in usage totals and logs.")],
    model: Annotated[list[str] | None, Option(help="A model that it may use. Repeatable.  [default: all]")] = None,
    priority: Annotated[int, Option(help="In a queue, higher goes first.")] = 0,
    tenant: Annotated[str | None, Option(help="Keys of one tenant share a prefix cache and stored responses.")] = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    max_concurrency: Annotated[int | None, Option(help="The most requests that it may have open.")] = None,
) -> None:
    """Print a new key. Only its digest is stored, so it cannot be shown again."""
    import asyncio

    from gateway.access.keyring import SECTION
    from gateway.access.secrets import digest, new_key
    from gateway.config import KeyConfig, parse_section

    key = new_key()
    options = {
        "name": name,
        "sha256": digest(key.encode()),
        "models": model,
        "priority": priority,
        "tenant": tenant,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "max_concurrency": max_concurrency,
    }
    with _settings() as settings:
        stored = parse_section(KeyConfig, options).model_dump(exclude_defaults=True)
        if name in settings.section(SECTION):
            fail(f"there is already a key named {name}; revoke it first")
        asyncio.run(settings.put(SECTION, name, stored))
    typer.echo(key)


@commands.command()
def revoke(name: str) -> None:
    """Refuse the key from now on. Its open requests finish."""
    import asyncio

    from gateway.access.keyring import SECTION

    with _settings() as settings:
        if name not in settings.section(SECTION):
            fail(f"no key named {name} was made by `gateway keys create`")
        asyncio.run(settings.put(SECTION, name, None))
    typer.echo(f"{name} is revoked.")


@commands.command("list")
def list_keys() -> None:
    """Show the stored keys' rights, and every key's usage so far."""
    from rich.console import Console
    from rich.table import Table

    from gateway.access.caller import USAGE
    from gateway.access.keyring import SECTION, usage_by_key
    from gateway.cli.connection import find_gateway

    with _settings() as settings:
        keys, gateway = settings.section(SECTION), find_gateway()
        usage = gateway.call("GET", "/admin/usage")["keys"] if gateway else usage_by_key(settings.local.totals())
    table = Table("key", "rights", *(measure.replace("_", " ") for measure in USAGE), box=None)
    for name in sorted({*keys, *usage}):
        rights = [f"{right}={value}" for right, value in keys.get(name, {}).items() if right not in ("name", "sha256")]
        described = " ".join(rights) or ("unlimited" if name in keys else "not a stored key")
        table.add_row(name, described, *(f"{usage.get(name, {}).get(measure, 0):,}" for measure in USAGE))
    Console(markup=False).print(table)
