"""`nnweave plugins`."""

from dataclasses import asdict

import click

import nnweave
from nnweave import BackendStatus, PluginStatus
from nnweave_cli.console import print_json, print_table
from nnweave_cli.options import json_option


@click.command("plugins")
@json_option
def command(as_json: bool) -> None:
    """List the plugins and their backends, with the cause for any that does not work."""
    plugins = nnweave.Runtime().status()
    if as_json:
        print_json({"plugins": plugins})
        return
    print_table(["plugin", "version", "state", "offers"], map(_plugin_row, plugins))
    backends = [backend for plugin in plugins for backend in plugin.backends]
    backends.sort(key=lambda backend: (backend.capabilities.reference, -backend.priority))
    click.echo()
    print_table(["backend", "priority", "capabilities", "devices"], map(_backend_row, backends))


def _plugin_row(plugin: PluginStatus) -> list[str]:
    offers = [f"{kind}: {', '.join(names)}" for kind, names in plugin.offers.items() if names]
    state = f"{plugin.state}: {plugin.cause}" if plugin.cause else plugin.state
    return [plugin.name, plugin.version, state, "; ".join(offers)]


def _backend_row(backend: BackendStatus) -> list[object]:
    capabilities = [name for name, claimed in asdict(backend.capabilities).items() if claimed]
    devices = (
        f"unavailable: {backend.unavailable}" if backend.unavailable else "; ".join(backend.devices)
    )
    return [backend.id, backend.priority, ", ".join(capabilities), devices]
