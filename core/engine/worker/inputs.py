"""A step's buffers on the device, and the batches that the model and the drafter read from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.spec.batch import Batch, GroupTables, Span
from engine.worker.buckets import Bucket
from engine.worker.staging import Buffers

if TYPE_CHECKING:
    from engine.worker.input_builder import InputBuilder


@dataclass(frozen=True, slots=True)
class Inputs:
    """One step's inputs on the device. They hold until the next step's are built. Its counts include padding.

    A `Batch` keeps what kernels prepare from it, in the memory of the graph that ran them. So each graph makes its own.
    """

    buffers: Buffers
    bucket: Bucket | None
    num_tokens: int
    num_decodes: int
    drafts: int
    """In a step with drafts, `num_speculative_tokens`: a request has so many more rows of logits. Otherwise 0."""
    verifies_in_prefill: bool
    """As in `Step`."""
    spans: Sequence[tuple[int, int, int]]
    """The fields of each real row's `Span`."""
    builder: "InputBuilder"

    @property
    def token_ids(self) -> Tensor:
        """[tokens], once `look_up_tokens` has run. A drafter on the device writes its draft tokens here."""
        return self.builder.token_ids[: self.num_tokens]

    @property
    def is_verify_batch(self) -> bool:
        return bool(self.drafts) and not self.verifies_in_prefill

    def verified_tokens(self) -> Tensor:
        """[requests that sample, 1 + drafts]: the token that each row of logits follows, in a step with drafts."""
        token_ids = self.token_ids
        if (
            self.verifies_in_prefill
        ):  # from the whole buffer, because one graph of the head serves every number of tokens
            token_ids = self.builder.token_ids.index_select(0, self.buffers["logits_indices"])
        return token_ids.view(-1, 1 + self.drafts)

    def real_drafts(self) -> Tensor:
        """[requests that sample, drafts]: which of the draft tokens in `verified_tokens` are not padding."""
        if self.verifies_in_prefill:
            indices = self.buffers["logits_indices"].view(-1, 1 + self.drafts)
            return indices[:, 1:] > indices[:, :-1]
        return self.buffers["positions"].view(-1, 1 + self.drafts)[:, 1:] >= 0

    def look_up_tokens(self) -> None:
        torch.index_select(self.builder.token_table, 0, self.buffers["token_indices"], out=self.token_ids)

    def make_batch(self, image_features: Tensor | None = None) -> Batch:
        buffers = self.buffers
        return self._batch(
            "",
            cu_seqlens_q=buffers["cu_seqlens_q"],
            num_decodes=self.num_decodes,
            spans=tuple(map(Span._make, self.spans)),
            drafts=self.drafts if self.is_verify_batch else 0,
            token_ids=self.token_ids,
            image_features=image_features,
            accepted=buffers["accepted"] if self.is_verify_batch else None,
            counts=buffers["counts"] if self.bucket and self.bucket.phase == "prefill" else None,
        )

    def make_draft_batch(self, index: int) -> Batch:
        """The decode batch for a drafter's pass. Rows that want fewer draft tokens are its padding."""
        offset = index - self.builder.lookahead
        spans = tuple(Span(req_index, first + offset, 1) for req_index, first, count in self.spans if count > index + 1)
        cu_seqlens_q = self.buffers["draft.cu_seqlens_q"]
        return self._batch(f"draft {index}.", cu_seqlens_q=cu_seqlens_q, num_decodes=len(cu_seqlens_q) - 1, spans=spans)

    def _batch(self, prefix: str, **fields: Any) -> Batch:
        buffers = self.buffers
        tables = self.builder.block_tables
        groups = {
            group: GroupTables(buffers[f"{prefix}slot_mapping {index}"], tables.on_device[index])
            for index, group in enumerate(tables.groups)
        }
        first = groups[tables.groups[0]]
        return Batch(
            positions=buffers[f"{prefix}positions"],
            slot_mapping=first.slot_mapping,
            req_indices=buffers["req_indices"],
            block_table=first.block_table,
            decode_context=buffers["decode_context"],
            groups=groups if len(groups) > 1 else {},
            dcp_group=self.builder.dcp_group,
            inputs={each.name: buffers[f"{prefix}input {each.name}"] for each in self.builder.declared},
            **fields,
        )
