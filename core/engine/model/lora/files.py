"""Where an adapter's two files are: in a folder, or on the hub."""

import re
from pathlib import Path

from engine.model.checkpoint import hub, mistakes
from engine.utils.errors import EngineError

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def find_files(path: str, within: Path | None = None) -> tuple[Path, Path]:
    """An adapter's config and its weights.

    With `within`, `path` is a local folder, relative to `within`. Neither it nor a symlink may lead outside.
    """
    try:
        config, weights = (_find(path, name, within) for name in (CONFIG, _WEIGHTS))
    except OSError as error:
        raise EngineError(f"Its path cannot be followed: {error.strerror}. Check its name and permissions.") from None
    if not config:
        raise EngineError(f"{path} has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote.")
    if not weights:
        raise EngineError(f"{path} has no {_WEIGHTS}. Pickles do not load: save it with safe_serialization=True.")
    return config, weights


def _find(path: str, name: str, within: Path | None) -> Path | None:
    if within:
        file = _confined(within / path / name, within)
        return file if file.is_file() else None
    if is_hub_name(path):
        return hub.download(path, name, None)
    file = Path(path).expanduser() / name
    if file.is_file():
        return file
    if mistake := mistakes.misplaced(file):
        raise EngineError(mistake)
    return None


def _confined(path: Path, folder: Path) -> Path:
    try:
        resolved = path.resolve()
    except (ValueError, RuntimeError):  # a null character, or a loop of links
        raise EngineError("Its path cannot be followed. Correct it.") from None
    if not resolved.is_relative_to(folder.resolve()):
        raise EngineError("Its files are outside the folder of --allowed-lora-path. Copy them into it.")
    return resolved
