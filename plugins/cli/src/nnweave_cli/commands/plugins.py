"""`nnweave plugins`."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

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
    print_table(["backend", "priority", "used", "devices"], chain(*map(_device_rows, backends)))
    click.echo()
    print_table(["backend", "capabilities"], map(_capability_row, backends))


def _plugin_row(plugin: PluginStatus) -> list[str]:
    offers = [f"{kind}: {', '.join(names)}" for kind, names in plugin.offers.items() if names]
    state = f"{plugin.state}: {plugin.cause}" if plugin.cause else plugin.state
    return [plugin.name, plugin.version, state, "; ".join(offers)]


def _device_rows(backend: BackendStatus) -> Iterator[list[object]]:
    """One for each device. The cause for having none says how to get one."""
    cause = backend.unavailable
    first, *others = [f"unavailable: {cause}"] if cause else backend.devices or [""]
    yield [backend.id, backend.priority, _when_used(backend), first]
    for device in others:
        yield ["", "", "", device]


def _when_used(backend: BackendStatus) -> str:
    can = backend.capabilities
    if can.simulated:
        return "if named"
    if can.opt_in:
        return "if named or faster"
    return "last" if can.reference else "by default"


def _capability_row(backend: BackendStatus) -> list[str]:
    claimed = [name for name, value in asdict(backend.capabilities).items() if value]
    return [backend.id, ", ".join(claimed)]
