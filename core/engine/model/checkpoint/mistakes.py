"""What people name in place of a checkpoint, and what to tell them."""

import re
from pathlib import Path

_GGUF = "GGUF weights, which do not load. Use the model's safetensors release; FP8, AWQ and GPTQ ones are smaller."
_PICKLED = (
    "pickled weights. Only safetensors load, because a pickle can run code. Download the model's safetensors, "
    "or convert it with transformers' save_pretrained."
)
_NATIVE = "Mistral's own format. Download config.json and the model*.safetensors files from the same repository."
_OTHER_FORMATS = {
    "adapter_config.json": "a LoRA adapter. Name its base model, and add --enable-lora --lora-modules NAME=FOLDER.",
    "*.gguf": _GGUF,
    "consolidated*.safetensors": _NATIVE,
    "pytorch_model*.bin": _PICKLED,
    "*.pth": _PICKLED,
}


def not_a_folder(path: Path) -> str:
    if path.suffix.lower() == ".gguf":
        return f"{path} holds {_GGUF}"
    if path.is_file() and path.with_name("config.json").is_file():
        return f"{path} is not a folder. Name the one that holds it: {path.parent}"
    return f"{path} is not a folder. Name the folder that holds config.json, or a hub model."


def other_format(folder: Path) -> str | None:
    return next((f"{folder} holds {text}" for files, text in _OTHER_FORMATS.items() if any(folder.glob(files))), None)


def no_config(folder: Path) -> str | None:
    """Advice for a folder without config.json: it may be one level too high, or an entry of the hub's cache."""
    if inner := sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]):
        return f"{folder} has no config.json. Name the folder that has, such as {inner[0].parent}"
    return None if any(folder.glob("model*.safetensors")) else other_format(folder)


def misplaced(path: Path) -> str | None:
    """Advice for a broken link or a misnamed file, which would be skipped in silence if it is optional."""
    if path.is_symlink():
        return f"{path} links to {path.readlink()}, which is not there. Copy with `cp -rL`, or mount the whole cache."
    for other in path.parent.glob("*"):
        if other.name != path.name and other.name.lower() in (path.name.lower(), f"{path.name.lower()}.txt"):
            return f"{other} must be named {path.name}. Rename it."
    return None


def whole_set(names: list[str]) -> list[str]:
    """All the shards that these file names imply, for a checkpoint without an index."""
    shards = {
        f"{found[1]}{number:0{len(found[2])}}{found[3]}"
        for name in names
        if (found := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)", name))
        for number in range(1, int(found[4]) + 1)
    }
    # A few checkpoints count from 0.
    return names if any(re.search(r"-0+-of-", name) for name in names) else sorted({*names, *shards})
