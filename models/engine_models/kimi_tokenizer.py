"""Kimi's tokenizer, built from its ranks file and settings instead of the code that ships with them."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from engine.formats import TokenizerFormat

_RESERVED_IDS = 256  # for added tokens, right after the ranks
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")

# No data file holds the split pattern. Runs of Han stand alone, so the classes for other words leave Han out.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERN = "|".join((r"\p{Han}+", _WORD, r"\p{N}{1,3}", _PUNCTUATION, _SPACE))


def _is_kimi(settings: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the tokenizer is Kimi's. Other families also call their class TikTokenTokenizer."""
    if code := settings.get("auto_map"):
        return "tokenization_kimi.TikTokenTokenizer" in str(code)
    return config.get("model_type") in ("kimi_k2", "kimi_k25")


def _build(path: Path, settings: dict[str, Any], chat_template: str | None) -> Any:
    ranks = _read_ranks(path)
    ids = range(len(ranks), len(ranks) + _RESERVED_IDS)
    added = _added_tokens(settings, ids)
    names = [token.content for token in added]
    roles = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    if unknown := sorted(set(roles.values()) - set(names)):  # transformers would give it an id that the model lacks
        raise ValueError(f"tokenizer_config.json uses {unknown[0]}, but its added_tokens_decoder gives that no id")

    from transformers import TokenizersBackend  # takes seconds
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(vocab_file=str(path), pattern=_PATTERN)
    # tiktoken's reader keeps a copy under the file's path, and goes on serving it after the file changes.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend = converter.converted()
    backend.add_tokens(added)
    for token_id, name in zip(ids, names, strict=True):
        if backend.token_to_id(name) != token_id:
            raise ValueError(f"tokenizer_config.json gives id {token_id} to {name}, which already has another")
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=chat_template or settings.get("chat_template"),
        extra_special_tokens=[
            token.content for token in added if token.special and token.content not in roles.values()
        ],
        **roles,
    )


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        ranks = {}
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"{path.name} is damaged, or is a Git LFS pointer. Download it again")
    return ranks


def _added_tokens(settings: dict[str, Any], ids: range) -> list[AddedToken]:
    named = {int(token_id): entry for token_id, entry in (settings.get("added_tokens_decoder") or {}).items()}
    if not named or any(token_id not in ids for token_id in named):
        raise ValueError(
            f"the added_tokens_decoder of tokenizer_config.json must name ids from {ids[0]} to {ids[-1]}, "
            "which follow those of tiktoken.model. Download both files again"
        )
    entries = (named.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True}) for token_id in ids)
    return [AddedToken(entry["content"], special=bool(entry.get("special")), normalized=False) for entry in entries]


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


KIMI = TokenizerFormat(name="kimi", file="tiktoken.model", matches=_is_kimi, build=_build)
TOKENIZERS = [KIMI]
