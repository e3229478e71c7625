"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from engine.errors import EngineError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder and revision:
            raise EngineError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        if not self._folder and (folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise EngineError(f"{name} is not a folder. Name the folder that holds config.json, or a hub model.")

    def find(self, file: str) -> Path | None:
        """A hub model's file is downloaded first."""
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except hub_errors.EntryNotFoundError as error:
            # Offline, a file that was never cached looks like one that the repository lacks.
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and file == "config.json":
                raise self._unreachable(error) from None
            return None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> EngineError:
        return EngineError(
            f"{self.name} is not a folder, and the hub did not supply it: {str(error).strip().splitlines()[0]} "
            "Check the name and the network. A gated model needs `hf auth login`."
        )

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        path = self.find(file)
        if path is None:
            if required:
                raise EngineError(f"{self.name} has no {file}. Name a checkpoint in the transformers format.")
            return {}
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise EngineError(f"{path} cannot be read as JSON ({error}). Correct it.") from None
        if not isinstance(values, dict):
            raise EngineError(f"{path} does not hold a JSON object. Correct it.")
        return values

    def read_config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """An override also reaches into `text_config`, where it would otherwise lose."""
        values = self.read_json("config.json", required=True) | overrides
        if isinstance(text := values.get("text_config"), dict):
            values["text_config"] = text | {key: overrides[key] for key in overrides.keys() & text.keys()}
        return values

    def weight_files(self) -> list[Path]:
        """Follows the index, because repositories often hold a second copy of the weights beside it."""
        names = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values()))
        if not names and self._folder and not self.find(_SINGLE):
            names = sorted(path.name for path in self._folder.glob("*.safetensors"))
        paths = []
        for name in names or [_SINGLE]:
            if (path := self.find(name)) is None:
                fix = "Download it again." if names else "Only safetensors load; convert other formats first."
                raise EngineError(f"{self.name} has no {name}. {fix} --load-format dummy needs no weights.")
            paths.append(path)
        return paths
