"""The files in which sentence-transformers says how a model pools."""

from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar, cast, get_args

import msgspec

from engine.config.pooling import PoolingMode
from engine.model.checkpoint.settings import read_value
from engine.model.checkpoint.source import Source
from engine.utils.errors import EngineError

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=1)]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]

_MODULES = "modules.json"
_PIPELINES = (
    ["Transformer"],
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
    ["Transformer", "LogitScore"],
)
_OLDER_MODE_KEYS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "weightedmean_tokens": "weightedmean",
}
_OTHER_POOLING_KEYS = ("word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt")
_TRANSFORMER_KEYS_REFUSED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Its class's name, if that is one of the library's own. Releases keep the classes in different packages."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    @property
    def file(self) -> str:
        path = PurePosixPath(self.path)
        if path.is_absolute() or ".." in path.parts:
            raise EngineError(f"{_MODULES}: the path {self.path} is outside the checkpoint. Correct it.")
        return str(path / "config.json")


class _LogitScore(msgspec.Struct):
    true_token_id: _TokenId
    false_token_id: _TokenId


class TransformerSettings(msgspec.Struct):
    """sentence_bert_config.json"""

    max_seq_length: _Count | None = None
    do_lower_case: bool = False


class ModelSettings(msgspec.Struct):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Count | None = None
    activation_fn: str | None = None

    @property
    def default_prompt(self) -> str:
        name = self.default_prompt_name
        if name and name not in self.prompts:
            raise EngineError(f"config_sentence_transformers.json: no prompt is called {name!r}. Correct it.")
        return self.prompts.get(name or "") or ""


class Modules:
    """A checkpoint's modules.json, and the settings of those modules. Without the file, it lists none."""

    def __init__(self, source: Source) -> None:
        self._source = source
        path = source.find(_MODULES)
        self._listed = _convert(read_value(path), list[_Module], _MODULES) if path else []
        self._by_kind = {module.kind: module for module in self._listed}

    def __contains__(self, kind: str) -> bool:
        return kind in self._by_kind

    def check(self) -> None:
        """Refuses modules that the engine would not run as sentence-transformers does."""
        kinds = [module.kind for module in self._listed]
        for kind in kinds:
            if not any(kind in pipeline for pipeline in _PIPELINES):
                raise EngineError(
                    f"{_MODULES} lists the module {kind}, which is not supported. Use a model that has only "
                    "Transformer, Pooling and Normalize."
                )
        if kinds and kinds not in _PIPELINES:
            raise EngineError(
                f"{_MODULES} lists {', '.join(kinds)}, which is not supported. It may list Transformer, then Pooling, "
                "then Normalize."
            )
        if kinds and (folder := self._listed[0].path.strip("./")):
            raise EngineError(f"{_MODULES} has the transformer in {folder}. Move its files up, and empty its path.")

    def mode(self) -> PoolingMode:
        """The pooling mode that its Pooling module is configured with."""
        file = self._by_kind["Pooling"].file
        values = self._read_module(file)
        older = {key: value for key, value in values.items() if key not in _OTHER_POOLING_KEYS}
        modes = []
        for key, is_on in older.items():
            name = key.removeprefix("pooling_mode_")
            if name == key or not isinstance(is_on, bool):
                raise EngineError(f"{file}: {key} = {is_on!r} is not supported. A mode is true or false. Correct it.")
            if is_on:
                modes.append(_OLDER_MODE_KEYS.get(name, name))
        if named := values.get("pooling_mode"):
            modes = _convert([named] if isinstance(named, str) else named, list[str], f"{file}: pooling_mode")
        mode = " and ".join(modes) or "mean"
        if mode not in get_args(PoolingMode):
            known = ", ".join(get_args(PoolingMode))
            raise EngineError(f"{file}: pooling by {mode} is not supported. Use a model with one of: {known}.")
        if not _convert(values.get("include_prompt", True), bool, f"{file}: include_prompt") and mode != "lasttoken":
            raise EngineError(
                f"{file}: include_prompt = false is not supported. Set it to true if your texts have no prompt."
            )
        return cast(PoolingMode, mode)

    def answer_tokens(self) -> tuple[int, int]:
        """The ids for "no" and for "yes", from its LogitScore module."""
        file = self._by_kind["LogitScore"].file
        tokens = _convert(self._read_module(file), _LogitScore, file)
        return tokens.false_token_id, tokens.true_token_id

    def transformer_settings(self) -> TransformerSettings:
        file = "sentence_bert_config.json"
        values = self._source.read_json(file) if self._listed else {}
        for key in _TRANSFORMER_KEYS_REFUSED:
            if values.get(key):
                raise EngineError(f"{file}: {key} is not supported. Use a model without it.")
        return _convert(values, TransformerSettings, file)

    def model_settings(self) -> ModelSettings:
        file = "config_sentence_transformers.json"
        return _convert(self._source.read_json(file) if self._listed else {}, ModelSettings, file)

    def _read_module(self, file: str) -> dict[str, Any]:
        if not self._source.find(file, needed=True):
            raise EngineError(f"{self._source.name} has no {file}, which {_MODULES} lists. Download it again.")
        return self._source.read_json(file)


def _convert(value: object, kind: type[_T], place: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise EngineError(f"{place}: {error}. Correct it.") from None
