"""A decoder as an embedding model or a reranker. Both read a prompt's last token, after the final norm."""

import torch
from torch import Tensor
from torch.nn import functional

from engine import EngineError
from engine.layers import Batch, Config, Context, Model, Pooler, Pooling, PoolingModel, Reader, Stored

QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
"""The prompt that Qwen3's rerankers were trained with."""


class _LastTokenPooler(Pooler):
    """The final norm, and for a score one row of weights: the classifier's, or the difference of two of the LM head."""

    def __init__(self, context: Context, decoder: Model, pooling: Pooling) -> None:
        embedding = decoder.embedding
        self._norm = decoder.head.final_norm
        self._hidden_size = embedding.hidden_size
        self._embeds = pooling.embeds
        self.size = embedding.hidden_size * pooling.embeds + pooling.scores
        self._rows = []
        if pooling.answer_tokens:
            if max(pooling.answer_tokens) >= embedding.vocab_size:
                raise EngineError(f"The model has no token {max(pooling.answer_tokens)} to score by. Check its files.")
            table = embedding.stored[0]
            name = table.name if decoder.head.tied_to and not context.holds("lm_head.weight") else "lm_head.weight"
            self._rows = [Stored(name, table.shape, range(token, token + 1)) for token in pooling.answer_tokens]
        elif pooling.scores:
            self._rows = [Stored("score.weight", (1, embedding.hidden_size))]
        super().__init__(context, None, [self._norm.stored(embedding.hidden_size), *self._rows])

    def load(self, reader: Reader, kernel: None) -> None:
        self._gain = self._norm.read(reader, self._hidden_size)
        rows = [reader.fetch(part, torch.float32) for part in self._rows]
        self._weight = rows[1] - rows[0] if len(rows) == 2 else next(iter(rows), None)

    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        x = functional.rms_norm(hidden_states.float(), self._gain.shape, self._gain, self._norm.epsilon)
        if self._embeds:
            out[:, : self._hidden_size] = x
        if self._weight is not None:
            out[:, -1] = (x * self._weight).sum(1)
        return out


class LastTokenModel(PoolingModel):
    """A decoder's blocks, with their cache, and a pooler in place of its LM head."""

    def __init__(self, decoder: Model, config: Config, context: Context, pooling: Pooling, pair_template: str) -> None:
        if pooling.mode != "lasttoken":
            raise EngineError(f"A decoder is pooled by its last token, and {pooling.mode} pooling is not supported.")
        if config.values.get("is_causal") is False or config.values.get("use_bidirectional_attention"):
            raise EngineError("config.json asks for attention both ways, which is not supported for a decoder.")
        context.layers.remove(decoder.head)
        self._decoder = decoder
        self.embedding = decoder.embedding
        self.max_length = decoder.max_length
        self.captures_prefill = decoder.captures_prefill
        self.skipped = (*decoder.skipped, "lm_head.*")
        self.head = _LastTokenPooler(context, decoder, pooling)
        self.pair_template = pair_template if pooling.scores else None

    def __call__(self, residual: Tensor, batch: Batch) -> None:
        self._decoder(residual, batch)

    def run_for_tokens(self, stream: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        return self._decoder.run_for_tokens(stream, batch, wanted)
