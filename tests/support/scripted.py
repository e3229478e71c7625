"""A checkpoint that reasons and calls a tool. Its weights are set so that each token decides the next."""

import itertools

import torch
from tokenizers import AddedToken
from transformers import AutoTokenizer

from support.checkpoints import END, write_checkpoint

THOUGHT, REMARK, ANSWER = "Let me see.", "Checking.", "It is sunny."
_SPECIAL = ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|first|>"]
_CALL = ["<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"city"', ': "Oslo"}}\n', "</tool_call>", "<end>"]
_OPENING = ["<|first|>", "<think>", "\nLet me", " see.\n", "</think>", "\n\n", "Checking."]
_ANSWER = ["\n\n\n", "It is", " sunny.", "<end>"]
_TEMPLATE = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<end>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.id }} {{ call.function["arguments"] | tojson }}{% endfor -%}
<end>{% endfor %}
{%- if not add_generation_prompt %}
{%- elif enable_thinking is false %}<think></think>{{ "\\n" * 3 }}
{%- elif messages[-1].role == "tool" %}{{ "\\n" * 3 }}
{%- else %}<|first|>{{ opening }}
{%- endif %}"""


def write_scripted(folder, call=_CALL):
    """`call` has the tokens of its tool call, which must all differ."""
    scripts = [[*_OPENING, *call], _ANSWER]
    tokenizer = AutoTokenizer.from_pretrained(write_checkpoint(folder, "Qwen3"))
    words = list(dict.fromkeys(word for script in scripts for word in script if word != "<end>"))
    tokenizer.add_tokens([AddedToken(word, special=word in _SPECIAL) for word in dict.fromkeys(_SPECIAL + words)])
    tokenizer.chat_template = _TEMPLATE

    def token(word):
        (only,) = tokenizer.encode(word)
        return only

    def edit(model):
        embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        # Off its script, the model closes whatever a grammar has opened.
        embedding[:, 0] = 1
        head[[END, *map(token, '"}],1')], 0] = torch.linspace(2, 1, 6)
        for column, (word, following) in enumerate(itertools.chain(*map(itertools.pairwise, scripts)), 1):
            embedding[token(word), column], head[token(following), column] = 1, 8

    write_checkpoint(folder, "Qwen3", edit=edit, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder
