"""Writes the extras: paths to the plugins when built from a checkout, version pins for a release."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class ExtrasHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        plugins = Path(self.root).resolve() / "plugins"
        pinned = os.environ.get("ENGINE_RELEASE") == "1" or not plugins.is_dir()

        def require(name: str) -> str:
            source = f"=={metadata['version']}" if pinned else f" @ {(plugins / name).as_uri()}"
            return f"engine-{name}{source}"

        families = self.config["families"]
        extras = {family: [require("kernels"), require(family)] for family in families}
        extras["all"] = [require(name) for name in ("kernels", *families)]
        metadata["optional-dependencies"] = extras | self.config["extras"]
