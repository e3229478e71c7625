"""Hashed n-gram embeddings: the lookup in a table in host memory, and how its rows are added to the streams.

Both look back at a request's last few tokens, which they keep as recurrent state.
"""

from engine_ops.ngram.lookup import NgramLookupOp
from engine_ops.ngram.mix import NgramMixOp

OPS = [NgramLookupOp(), NgramMixOp()]
