"""Tiny embedding models and rerankers with random weights, and what transformers makes of them."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.checkpoints import TINY

TEXTS = ["a", "The cat sat on the mat.", "Rain, again. " * 5, "Who wrote <pad> or [SEP] here?", "B c"]
QUERY = "Where is the cat?"
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_MODE_KEYS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "weightedmean": "weightedmean_tokens"}


def write_model(folder, architecture, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    if architecture.startswith("Qwen3"):
        tokenizer = _qwen_tokenizer(appends_end=architecture == "Qwen3Model")
        sizes = TINY | {"pad_token_id": tokenizer.pad_token_id}
    else:
        tokenizer = _bert_tokenizer() if architecture.startswith("Bert") else _roberta_tokenizer()
        sizes = _ENCODER | {"max_position_embeddings": 130, "type_vocab_size": 1 + architecture.startswith("Bert")}
    model = kind(kind.config_class(**sizes | {"vocab_size": len(tokenizer), "num_labels": 1} | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(name.endswith("weight"), 0.2)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_modules(folder, mode, *, normalize=True, **transformer):
    """The files that sentence-transformers adds."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    pooling = {"pooling_mode_mean_tokens": False, f"pooling_mode_{_MODE_KEYS.get(mode, mode)}": True}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))
    return folder


def _bert_tokenizer():
    letters = string.ascii_letters + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=False)


def _roberta_tokenizer():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation, "<mask>"]
    return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])


def _qwen_tokenizer(*, appends_end):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "no", "ye", "yes"]
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    if appends_end:
        end = ("<|endoftext|>", len(pieces))
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<|endoftext|>")


class Oracle:
    """One text at a time, so that no padding or mask plays a part."""

    def __init__(self, folder, auto="AutoModel", dtype=torch.float32):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = getattr(transformers, auto).from_pretrained(folder, dtype=dtype).eval()

    def inputs(self, *texts, limit=None):
        return self.tokenizer(*texts, truncation=bool(limit), max_length=limit, return_tensors="pt")

    @torch.no_grad()
    def run(self, *texts, limit=None):
        inputs = self.inputs(*texts, limit=limit)
        inputs.pop("attention_mask")
        return self._model(**inputs)

    def embed(self, texts, mode, *, normalize=True, dimensions=None, limit=None):
        rows = []
        for text in texts:
            states = self.run(text, limit=limit).last_hidden_state[0].float()
            weights = torch.arange(1.0, len(states) + 1)[:, None]
            pooled = {
                "cls": states[0],
                "lasttoken": states[-1],
                "mean": states.mean(0),
                "max": states.max(0).values,
                "mean_sqrt_len_tokens": states.sum(0) / len(states) ** 0.5,
                "weightedmean": (states * weights).sum(0) / weights.sum(),
            }
            rows.append(pooled[mode][:dimensions])
        return torch.nn.functional.normalize(torch.stack(rows)) if normalize else torch.stack(rows)

    def logits(self, query, documents, limit=None):
        """A cross-encoder's."""
        return torch.cat([self.run([query], [document], limit=limit).logits[0].float() for document in documents])

    @torch.no_grad()
    def yes_over_no(self, tokens):
        no, yes = self.tokenizer.convert_tokens_to_ids(["no", "yes"])
        logits = self._model(torch.tensor([tokens])).logits[0, -1]
        return logits[[no, yes]].softmax(0)[1].item()
