"""A step's attention metadata: which request each token belongs to, and where its cache entry goes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from engine.spec.cache_group import CacheGroup
from engine.spec.context_parallel import ContextParallelGroup
from engine.spec.kernel import Kernel

_ALIASES = {
    "slots": "slot_mapping",
    "seats": "req_indices",
    "starts": "cu_seqlens_q",
    "page_table": "block_table",
    "decodes": "num_decodes",
}


class _Span(NamedTuple):
    req_index: int
    position: int
    """Of its first token in this step: the number of tokens that are already cached."""
    tokens: int


class Span(_Span):
    """One row of a batch, on the host. `seat` is an alias of `req_index`."""

    __slots__ = ()

    def __new__(cls, req_index: int = 0, position: int = 0, tokens: int = 1, *, seat: int | None = None) -> Self:
        return tuple.__new__(cls, (req_index if seat is None else seat, position, tokens))

    def _replace(self, **changes: int) -> Self:
        return type(self)(**self._asdict() | changes)

    @property
    def seat(self) -> int:
        return self.req_index


class GroupTables(NamedTuple):
    """The fields of a `Batch` that differ between cache groups."""

    slot_mapping: Tensor
    block_table: Tensor


class _TakesAliases(type):
    """Lets the constructor of `Batch`, and `dataclasses.replace`, take its fields by their aliases."""

    def __call__(cls, *values: Any, **named: Any) -> Any:
        for alias in _ALIASES.keys() & named.keys():
            named[_ALIASES[alias]] = named.pop(alias)
        return super().__call__(*values, **named)

    @property
    def __signature__(cls) -> inspect.Signature:
        _, *fields = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        aliases = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _ALIASES]
        return inspect.Signature([*fields, *aliases])


def _alias(name: str) -> Any:
    return property(lambda batch: getattr(batch, _ALIASES[name]), doc=f"An alias of `{_ALIASES[name]}`.")


@dataclass(frozen=True, slots=True)
class Batch(metaclass=_TakesAliases):
    """The attention metadata of a step. A row is one request's tokens in it. Decode rows, of one token, come first.

    All tensors are int32 and 16-byte aligned. A padding token has position -1 and slot -1, and must change no cache.
    A batch is of one of four kinds:

    - Decode: every row has one token. Padding rows may fill it up to a graph's size.
    - Prefill: some rows are longer, and nothing is padding. It is never captured.
    - Verify: `drafts` is not 0. Each row has 1 + `drafts` tokens, of which any number at the end may be padding.
      Only kernels that set `verifies` get one.
    - Captured prefill: `counts` is not None, and the host knows only the sizes of the tensors. Padding tokens follow
      the real ones, and padding rows have no tokens. Only kernels that set `captures_prefill` get one.

    In the last two, the results for padding tokens are not used, but must be finite. In a step that reads a prompt, a
    request's token and its draft tokens are an ordinary prefill row, unless the model has recurrent states.
    """

    positions: Tensor
    """[tokens]: each token's index in its request. It attends to the tokens up to that one."""
    slot_mapping: Tensor
    """[tokens]: where each token's cache entry goes, as block × page_size + offset."""
    req_indices: Tensor
    """[rows]: each row's index in `block_table`, and its slot of recurrent state. It is fixed while a request runs."""
    cu_seqlens_q: Tensor
    """[rows + 1]: row r holds the tokens from cu_seqlens_q[r] up to cu_seqlens_q[r + 1]."""
    block_table: Tensor
    """[max_num_seqs, blocks]. Entries past a request's length, or wholly behind its sliding window, are stale."""
    decode_context: Tensor
    """[1]: roughly the summed context lengths of the decode or verify rows, for sizing split-KV."""
    num_decodes: int
    """The number of decode rows, padding included. It is 0 in a verify batch and in a captured prefill."""
    spans: tuple[Span, ...]
    """The rows without padding. A graph would freeze this, so a kernel that reads it is not capturable.

    With speculative decoding, only such a kernel gets exact positions for decode and verify rows.
    """
    drafts: int = 0
    """In a verify batch, the spec's number of draft tokens. Otherwise 0."""
    accepted: Tensor | None = None
    """[rows], in a verify batch: how many draft tokens were accepted in each request's previous row."""
    counts: Tensor | None = None
    """[3], in a captured prefill: the numbers of decode rows, of all real rows and of real tokens."""
    groups: Mapping[CacheGroup, GroupTables] = field(default_factory=dict)
    """Each paged cache group's tables, if the model has more than one such group."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The step inputs that the model's layers declared, by name."""
    token_ids: Tensor | None = None
    """[tokens], for a layer that looks tokens up. The engine sets it on every pipeline stage, but not for a drafter."""
    image_features: Tensor | None = None
    """[tokens, `Tower.depth`, hidden_size], with zeros for text. It may be None if the step has no image token."""
    writes_only: bool = False
    """A hint that the result is not read, so an attention kernel need only write the cache."""
    dcp_group: ContextParallelGroup | None = None
    """For a spec with a `dcp_size`. Its `slot_mapping` is then -1 for the tokens that another rank caches."""
    read_tokens: Tensor | None = None
    """A hint that only the results of the tokens at these indices are read. The others must still be finite."""
    _memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    slots = _alias("slots")
    seats = _alias("seats")
    starts = _alias("starts")
    page_table = _alias("page_table")
    decodes = _alias("decodes")

    def for_group(self, group: CacheGroup) -> "Batch":
        """This batch with a cache group's `slot_mapping` and `block_table`. A layer passes that to its kernel."""
        if group not in self.groups:
            return self
        if group not in self._memo:
            tables = self.groups[group]
            self._memo[group] = replace(
                self, slot_mapping=tables.slot_mapping, block_table=tables.block_table, groups={}
            )
        own: Batch = self._memo[group]
        return own

    def prepared(self, kernel: Kernel[Any]) -> Any:
        """What `kernel.prepare` makes of this batch. It runs once a step, however many layers ask."""
        if kernel not in self._memo:
            self._memo[kernel] = kernel.prepare(self)
        return self._memo[kernel]

    def split(self) -> tuple["Batch", "Batch"]:
        """A prefill batch as two: its decode rows, and the others."""
        if "split" not in self._memo:
            first = self.num_decodes  # of tokens, and of rows
            decode = replace(
                self,
                positions=self.positions[:first],
                slot_mapping=self.slot_mapping[:first],
                req_indices=self.req_indices[:first],
                cu_seqlens_q=self.cu_seqlens_q[: first + 1],
                spans=self.spans[:first],
                inputs={name: values[:first] for name, values in self.inputs.items()},
                token_ids=None,
                image_features=None,
                read_tokens=None,
            )
            # Copies, because a slice would lose the alignment.
            prefill = replace(
                self,
                positions=self.positions[first:].clone(),
                slot_mapping=self.slot_mapping[first:].clone(),
                req_indices=self.req_indices[first:].clone(),
                cu_seqlens_q=self.cu_seqlens_q[first:] - first,
                num_decodes=0,
                spans=self.spans[first:],
                inputs={name: values[first:].clone() for name, values in self.inputs.items()},
                token_ids=None,
                image_features=None,
                read_tokens=None,
            )
            self._memo["split"] = decode, prefill
        parts: tuple[Batch, Batch] = self._memo["split"]
        return parts
