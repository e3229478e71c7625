"""/v1/load_lora_adapter and /v1/unload_lora_adapter, which exist only with --allowed-lora-path."""

import os
from pathlib import Path
from typing import Annotated

from fastapi import Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from engine.config.lora import read_lora_modules
from engine.config.options import Options, ServerOptions
from engine.frontend.adapters import Adapter
from engine.server.serving import Serving
from engine.utils.console import log
from engine.utils.errors import EngineError, RequestError

_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class LoadAdapterRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False


class UnloadAdapterRequest(BaseModel):
    lora_name: _Text


async def load_lora_adapter(serving: Serving, body: LoadAdapterRequest) -> Response:
    """Offers an adapter as a model. With `load_inplace`, it replaces the one of that name for new requests."""
    adapters = serving.frontend.adapters
    adapter = Adapter(body.lora_name, body.lora_path, within=Path(serving.adapters_folder or "").expanduser())
    async with serving.reading_adapter:
        if adapter.name in serving.model_names:
            raise RequestError(f"`{adapter.name}` is the base model's name. Choose another.", "lora_name")
        if adapter.name in adapters.named and not body.load_inplace:
            raise RequestError(f"The adapter `{adapter.name}` is loaded. Unload it, or set load_inplace.", "lora_name")
        weights = await serving.in_thread(adapters.read, adapter)
        serving.check_model()
        adapters.add(adapter, weights)
    log.info("Loaded the adapter %r from %r", adapter.name, adapter.path)
    return PlainTextResponse(f"Success: LoRA adapter '{adapter.name}' added successfully.")


async def unload_lora_adapter(serving: Serving, body: UnloadAdapterRequest) -> Response:
    """Takes an adapter off the list of models. The requests that have it run to their end."""
    adapters = serving.frontend.adapters
    if body.lora_name not in adapters.named:
        raise HTTPException(404, f"The adapter `{body.lora_name}` is not loaded. /v1/models lists those that are.")
    adapters.remove(body.lora_name)
    log.info("Unloaded the adapter %r", body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def check_adapter_options(options: Options, settings: ServerOptions) -> None:
    """Runs before the model loads."""
    for module in read_lora_modules(options.lora_modules):
        if module.name in settings.served_model_name:
            raise EngineError(f"--lora-modules: {module.name} is the base model's name. Choose another.")
    folder = settings.allowed_lora_path
    if folder is None:
        if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"):
            log.warning("VLLM_ALLOW_RUNTIME_LORA_UPDATING has no effect. Name a folder with --allowed-lora-path.")
    elif not options.enable_lora:
        raise EngineError("--allowed-lora-path needs --enable-lora. Add that, or leave this out.")
    elif not folder or not Path(folder).expanduser().is_dir():
        raise EngineError(f"--allowed-lora-path: {folder!r} is not a folder. Name the one that will hold the adapters.")
