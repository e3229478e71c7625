"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from engine.config.options import merged
from engine.model.checkpoint import hub, mistakes
from engine.model.checkpoint.header import Entry, merge_headers, read_header
from engine.model.checkpoint.settings import read_object
from engine.model.checkpoint.textfile import check_readable, read_text
from engine.utils.console import log, size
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


class NotAtHandError(EngineError):
    """A weight file would have to be downloaded, and only its header was wanted."""


class Source:
    """A folder, or one commit of a hub model."""

    def __init__(self, name: str, revision: str | None = None, *, headers_only: bool = False) -> None:
        self.name, self.headers_only = name, headers_only
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder and revision:
            raise EngineError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        if not self._folder and (folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise EngineError(mistakes.not_a_folder(folder))
        self.revision = None if self._folder else hub.resolve(name, revision)

    def find(self, file: str, download_dir: str | None = None, *, needed: bool = False) -> Path | None:
        """The path of one of the checkpoint's files, or None. A hub model's is downloaded first."""
        if not self._folder:
            return hub.download(self.name, file, self.revision, download_dir, needed=needed)
        if (path := self._folder / file).is_file():
            check_readable(path)
            return path
        if mistake := mistakes.misplaced(path):
            raise EngineError(mistake)
        return None

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        path = self.find(file, needed=required)
        if path is None:
            if required:
                plain = f"{self.name} has no {file}. Name a checkpoint in the transformers format; GGUF does not load."
                raise EngineError((self._folder and mistakes.no_config(self._folder)) or plain)
            return {}
        return read_object(path)

    def read_config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """config.json, with the overrides merged in. They also go into `text_config`, whose keys would win."""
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
        named = (values.get("quantization_config") or {}).get("quant_method")
        if not named and (own := self.read_json("hf_quant_config.json")):
            values["quantization_config"] = own | {"quant_method": "modelopt"}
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
            # Fetched here, because transformers takes a hub error for a file that is not there.
            cached = [path for path in map(self.find, _TOKENIZER_TEXTS) if path]
            return str(cached[0].parent) if cached and hub.why_unreachable(self.name) else self.name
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
        return frozenset((not self._folder and self._weight_map()) or self.headers(download_dir))

    def headers(self, download_dir: str | None = None) -> dict[str, Entry]:
        """The dtype and shape of each tensor. Of a hub file that is not in the cache, only the header is fetched."""
        if self._folder:
            return merge_headers((path.name, read_header(path)[0]) for path in self.weight_files())

        def header(file: str) -> dict[str, Entry]:
            is_remote = hub.cached(self.name, file, self.revision, download_dir) is True
            remote = hub.remote_header(self.name, file, self.revision) if is_remote else None
            return remote or read_header(self._weight_file(file, download_dir))[0]

        return merge_headers(hub.in_parallel(header, self._shards or [_SINGLE]))

    def _weight_map(self) -> dict[str, str]:
        """From each tensor's name to its file. Empty without an index."""
        index = self.read_json(_INDEX).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
            raise EngineError(f"The weight_map in {_INDEX} does not name files. Download it again.")
        return index

    @functools.cached_property
    def _shards(self) -> list[str]:
        """The safetensors files, by the index if there is one: repositories often hold a second copy beside it.

        Empty if there should be just model.safetensors.
        """
        names = sorted(set(self._weight_map().values()))
        if not names and self._folder and not self.find(_SINGLE):
            own = [path.name for path in self._folder.glob("*.safetensors")]
            names = mistakes.whole_set(sorted(name for name in own if not name.startswith((".", "consolidated"))))
        return names

    def _weight_file(self, file: str, download_dir: str | None) -> Path:
        if self.headers_only and not self._folder and hub.cached(self.name, file, self.revision, download_dir) is True:
            raise NotAtHandError(f"The hub did not supply the header of {file} of {self.name}.")
        if path := self.find(file, download_dir, needed=True):
            return path
        fix = "Download it again." if self._shards else "Only safetensors load; convert other formats first."
        other = self._folder and not any(map(self.find, self._shards)) and mistakes.other_format(self._folder)
        raise EngineError(other or f"{self.name} has no {file}. {fix} --load-format dummy needs no weights.")

    def weight_files(self, download_dir: str | None = None) -> list[Path]:
        """The paths of the safetensors files. A hub model's are downloaded first, several at once."""
        files = self._shards or [_SINGLE]
        path_of = functools.partial(self._weight_file, download_dir=download_dir)
        remote = [] if self._folder else files
        if missing := [file for file in remote if hub.cached(self.name, file, self.revision, download_dir) is True]:
            log.info(
                "Downloading %d of the %d weight files of %s at %s", len(missing), len(files), self.name, self.revision
            )
            nbytes = 0
            for count, (_, path) in enumerate(hub.in_parallel(path_of, missing), 1):
                nbytes += path.stat().st_size
                log.info("Downloaded %d of %d files, %s", count, len(missing), size(nbytes))
        return list(map(path_of, files))
