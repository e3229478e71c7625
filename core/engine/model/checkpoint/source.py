"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine.config.options import merged
from engine.model.checkpoint import hub, mistakes
from engine.model.checkpoint.settings import read_object
from engine.model.checkpoint.textfile import check_readable, read_text
from engine.utils.errors import EngineError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_TOKENIZER_TEXTS = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "config.json",
)


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder and revision:
            raise EngineError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        if not self._folder and (folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise EngineError(mistakes.not_a_folder(folder))

    def find(self, file: str, download_dir: str | None = None) -> Path | None:
        """The path of one of the checkpoint's files, or None. A hub model's is downloaded first."""
        if not self._folder:
            return hub.download(self.name, file, self.revision, download_dir)
        if (path := self._folder / file).is_file():
            check_readable(path)
            return path
        if mistake := mistakes.misplaced(path):
            raise EngineError(mistake)
        return None

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        path = self.find(file)
        if path is None:
            if required:
                plain = f"{self.name} has no {file}. Name a checkpoint in the transformers format; GGUF does not load."
                raise EngineError((self._folder and mistakes.no_config(self._folder)) or plain)
            return {}
        return read_object(path)

    def read_config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """config.json, with the overrides merged in. They also reach into `text_config`, where they would lose."""
        values = merged(self.read_json("config.json", required=True), overrides)
        for holder in (values, values.get("text_config")):
            nested = holder.get("rope_parameters") if isinstance(holder, dict) else None
            if overrides.get("rope_theta") and isinstance(nested, dict) and "rope_theta" in nested:
                nested["rope_theta"] = overrides["rope_theta"]  # newer files keep it here, where it would win
        for key, kind in (("text_config", dict), ("quantization_config", dict), ("architectures", list)):
            if not isinstance(values.get(key) or kind(), kind):
                raise EngineError(
                    f"config.json: {key} must be {'a list' if kind is list else 'an object'}. Correct it."
                )
        if text := values.get("text_config"):
            values["text_config"] = merged(text, {key: overrides[key] for key in overrides.keys() & text.keys()})
        return values

    @functools.cached_property
    def location(self) -> str:
        """The folder or hub name to give transformers.

        It reads only plain UTF-8, and would send a template's byte order mark to the model. So a folder with other
        encodings is mirrored in a temporary one.
        """
        if not self._folder:
            cached = hub.why_unreachable(self.name, self.revision) and self.find("tokenizer_config.json")
            return str(cached.parent) if isinstance(cached, Path) else self.name
        paths = filter(None, map(self.find, _TOKENIZER_TEXTS))
        recoded = {path.name: text for path in paths if (text := read_text(path).encode()) != path.read_bytes()}
        if not recoded:
            return str(self._folder)
        self._copy = tempfile.TemporaryDirectory(prefix=f"{self._folder.name}-")
        for path in self._folder.iterdir():
            if path.name in recoded:
                Path(self._copy.name, path.name).write_bytes(recoded[path.name])
            else:
                Path(self._copy.name, path.name).symlink_to(path.absolute())
        return self._copy.name

    def tensor_names(self, download_dir: str | None = None) -> frozenset[str]:
        """The names of the checkpoint's tensors, found without downloading its weights."""
        if not self._folder:
            names = self._weight_map() or hub.tensor_names(self.name, _SINGLE, self.revision, download_dir)
            if names:
                return frozenset(names)
        return frozenset(name for path in self.weight_files(download_dir) for name in _names_in(path))

    def _weight_map(self) -> dict[str, str]:
        """From each tensor's name to its file. Empty without an index."""
        index = self.read_json(_INDEX).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
            raise EngineError(f"The weight_map in {_INDEX} does not name files. Download it again.")
        return index

    def weight_files(self, download_dir: str | None = None) -> list[Path]:
        """The safetensors files, by the index if there is one: repositories often hold a second copy beside it."""
        names = sorted(set(self._weight_map().values()))
        if not names and self._folder and not self.find(_SINGLE):
            own = [path.name for path in self._folder.glob("*.safetensors")]
            names = mistakes.whole_set(sorted(name for name in own if not name.startswith((".", "consolidated"))))
        paths = []
        for name in names or [_SINGLE]:
            if (path := self.find(name, download_dir)) is None:
                fix = "Download it again." if names else "Only safetensors load; convert other formats first."
                other = self._folder and not any(map(self.find, names)) and mistakes.other_format(self._folder)
                raise EngineError(other or f"{self.name} has no {name}. {fix} --load-format dummy needs no weights.")
            paths.append(path)
        return paths


def _names_in(path: Path) -> list[str]:
    try:
        return list(safe_open(path, framework="numpy").keys())
    except (SafetensorError, OSError) as error:
        raise EngineError(f"{path} is damaged or cut short ({error}). Download it again.") from None
