"""Sparse attention: an indexer lists the cache slots that each token attends to, and attention reads only those."""

from engine_ops.sparse.attention import SparseAttentionSpec, SparseLatentSpec
from engine_ops.sparse.indexer import IndexerSpec, IndexerWeights
from engine_ops.sparse.ops import IndexerOp, SparseAttentionOp, SparseLatentOp
from engine_ops.sparse.selection import Selection, select

__all__ = ["IndexerSpec", "IndexerWeights", "Selection", "SparseAttentionSpec", "SparseLatentSpec", "select"]

OPS = [IndexerOp(), SparseAttentionOp(), SparseLatentOp()]
