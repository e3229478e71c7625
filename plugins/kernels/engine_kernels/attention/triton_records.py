"""Records: what a rank of a context-parallel group has found in its shard, on its way to the rank that has the head.

A buffer of them is [ranks, tokens, heads, width], as the all-to-all sends it. A record is a result in the model's
dtype, and its lse in fp32 and base 2. RECORDS is a `context_parallel.Records`.
"""

import triton
import triton.language as tl


@triton.jit
def by_rank(tokens: tl.tensor, group_heads: tl.tensor, num_tokens: tl.tensor, RECORDS: tl.constexpr) -> tl.tensor:
    """The index in [ranks, tokens, heads] of a head that counts among all the group's."""
    return (group_heads // RECORDS.heads * num_tokens + tokens) * RECORDS.heads + group_heads % RECORDS.heads


@triton.jit
def lse_of(records: tl.tensor, RECORDS: tl.constexpr) -> tl.tensor:
    return (records + RECORDS.lse_column).to(tl.pointer_type(tl.float32), bitcast=True)


@triton.jit
def store_records(
    records: tl.tensor, columns: tl.tensor, real: tl.tensor, results: tl.tensor, lse: tl.tensor, RECORDS: tl.constexpr
) -> None:
    """Stores some columns of the `real` ones of these records. Whoever has the first column also stores the lse."""
    tl.store(records + columns, results, real & (columns < RECORDS.size))
    tl.store(lse_of(records, RECORDS), lse, real & (tl.min(columns) == 0))
