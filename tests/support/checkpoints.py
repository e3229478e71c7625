"""Tiny checkpoints with random weights, written by transformers itself."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, END = 260, 256
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END,
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_checkpoint(folder, family, *, edit=None, shard_size="50GB", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**TINY | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    with torch.no_grad():
        # transformers starts norms at one and biases at zero, which would hide mistakes in both.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(name.endswith("weight"), 0.2)
            else:
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        if edit:
            edit(model)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE)


def edit_json(path, *removed, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed}))


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(END), k=length) for length in lengths]
