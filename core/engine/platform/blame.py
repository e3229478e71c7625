"""Finds the plugin whose code an exception passed through. It loads no plugin."""

import traceback
from importlib import metadata


def plugin_at_fault(error: BaseException) -> str | None:
    """The name of the innermost plugin in the traceback. None if it holds only the core's own code."""
    owners = {entry.module.partition(".")[0]: entry.name for entry in metadata.entry_points(group="engine")}
    owners.pop("engine", None)
    found = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        found = owners.get(frame.f_globals.get("__name__", "").partition(".")[0], found)
    return found
