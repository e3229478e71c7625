"""Where a step's tokens belong: what attention needs beside the activations."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """One row of a batch, on the host."""

    req_index: int
    position: int
    """Of its first token in this step. Above 0, the row has history."""
    tokens: int


@dataclass(frozen=True, slots=True)
class Batch:
    """A row is one request's run of tokens in this step. Rows of one token come first.

    All tensors are int32 and 16-byte aligned. A batch of one-token rows may be padded to a graph's size;
    a padding row has position -1 and slot -1, and must change no cache.

    A batch that verifies drafts goes only to kernels that say `verifies`. Each of its rows has 1 + `drafts` tokens,
    of which any number at the end may be padding. Their results do not count, but must be finite.
    """

    positions: Tensor
    """[tokens]"""
    slots: Tensor
    """[tokens]: where each token's cache entry goes, as page × page_size + offset."""
    seats: Tensor
    """[rows]: each row's line of `page_table`. A request keeps its seat while it runs."""
    starts: Tensor
    """[rows + 1]: row r holds the tokens from starts[r] up to starts[r + 1]."""
    page_table: Tensor
    """[seats, pages]. Entries past a request's length are stale."""
    decode_context: Tensor
    """[1]: the summed lengths of the one-token or verifying rows, roughly, for dividing their work."""
    decodes: int
    """How many rows have one token, padding included."""
    spans: tuple[Span, ...]
    """The rows without padding. A graph would freeze this, so a kernel that reads it is not capturable.

    With speculative decoding, only such a kernel gets exact positions for one-token and verifying rows.
    """
    drafts: int = 0
    """0, or the spec's if this batch verifies. Then `decodes` is 0, and it may be captured."""
    accepted: Tensor | None = None
    """[rows], if it verifies: how many of the drafts in each seat's previous row were accepted."""
