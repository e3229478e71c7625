"""Each family's files, in miniature, against tiktoken, tokenizers and AutoTokenizer."""

import base64
import json
import random

import pytest
import tiktoken
import tokenizers
import transformers
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers

from engine.config.options import Options
from engine.frontend.chat.template import ChatTemplate, Conversation
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source
from engine.scheduler.request import Request
from engine.utils.errors import EngineError
from engine.worker.structured.guide import Compiler, Guide
from engine.worker.structured.vocabulary import read_vocabulary

TEXTS = [
    "Hello world, it's HTTPServer's turn; WE'LL see camelCase.",
    "你好世界，今天天气很好。abc汉字def 漢字とかなカナ 〇々 한국어",
    "👩‍👩‍👧 ok 🙂🙂! naïve cafe\u0301",
    "1234567 3.14159 ١٢٣٤ 2024年12月",
    "a  b     c\t\td \n\n  e\r\n\u3000\u00a0f   ",
    "def f(x):\n    return x/2  # half\n",
]
_random = random.Random(0)
SAMPLES = ["", *TEXTS, *("".join(_random.choices("".join(TEXTS), k=30)) for _ in range(100))]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"

# Spelled with lookaheads where the engine intersects classes, so that one slip cannot hide in both.
_HEAD, _TAIL = r"(?:(?!\p{Han}|\p{Ll})[\p{L}\p{M}])", r"(?:(?!\p{Han}|\p{Lu}|\p{Lt})[\p{L}\p{M}])"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KIMI_PATTERN = (
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?"
    + f"(?:{_HEAD}*{_TAIL}+|{_HEAD}+{_TAIL}*)"
    + r"(?i:'(?:[stmd]|re|ve|ll))?|\p{N}{1,3}|"
    + _REST
)
OTHER_PATTERN = r" ?\p{L}+|\p{N}|" + _REST


def _ranks():
    """Every short run of bytes in the texts, even across words, so that a wrong split changes the ids."""
    data = [text.encode() for text in TEXTS]
    runs = [text[at : at + size] for size in range(2, 7) for text in data for at in range(len(text) - size + 1)]
    return {token: rank for rank, token in enumerate(dict.fromkeys([bytes([byte]) for byte in range(256)] + runs))}


RANKS = _ranks()
BASE = len(RANKS)
KIMI_ADDED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|tool_call_begin|>": 13, "<think>": 22, "[PAD]": 255}
KIMI_PLAIN = ("<|tool_call_begin|>", "<think>")
KIMI_SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {
        BASE + slot: {"content": name, "special": name not in KIMI_PLAIN} for name, slot in KIMI_ADDED.items()
    },
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "pad_token": "[PAD]",
}
TEKKEN_SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[TOOL_CALLS]"]
TEKKEN = {
    "config": {"pattern": OTHER_PATTERN, "default_vocab_size": BASE - 20, "default_num_special_tokens": 10},
    "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in RANKS.items()],
    "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(TEKKEN_SPECIAL)],
}


@pytest.fixture
def folder(tmp_path):
    """Holds code that leaves a mark if anything runs it."""
    marker = tmp_path / "ran"
    for module in ("tokenization_kimi", "tokenization_other", "configuration_remote"):
        (tmp_path / f"{module}.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    yield tmp_path
    assert not marker.exists()


def write_json(folder, **files):
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def remote_config(kind):
    return {"model_type": kind, "auto_map": {"AutoConfig": "configuration_remote.Config"}, "hidden_size": "wide"}


def write_kimi(folder, kind="kimi_k2", ranks=RANKS, **changes):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_json(folder, tokenizer_config=KIMI_SETTINGS | changes, config=remote_config(kind))


def write_trained(folder, special, *, adds_bos=False, byte_level=True):
    """The first special token is the BOS."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        split = pre_tokenizers.Split(Regex(OTHER_PATTERN), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    with_bos = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    tokenizer.post_processor = with_bos if adds_bos else processors.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def load(folder):
    return Tokenizer(Source(str(folder)))


def check(tokenizer, oracle, *, start, marked):
    for text in [*SAMPLES, marked]:
        tokens = oracle(text)
        assert tokenizer.encode(text, add_special_tokens=False) == tokens, text
        assert tokenizer.encode(text) == start + tokens
        assert tokenizer.decode(tokens) == text
        stream = tokenizer.stream(start, skip_special_tokens=False)
        assert "".join(map(stream.add, tokens)) + stream.flush() == text


def chat(tokenizer):
    text = ChatTemplate(tokenizer.original, Options(model="")).render(
        Conversation(messages=[{"role": "user", "content": "a"}])
    )
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("changes", [{}, {"kind": "kimi_k25", "auto_map": None}, {"kind": "deepseek_v3"}])
def test_kimi_matches_tiktoken(folder, changes):
    write_kimi(folder, **changes)
    names = {slot: f"<|reserved_token_{BASE + slot}|>" for slot in range(256)}
    names |= {slot: name for name, slot in KIMI_ADDED.items()}
    special = {name: BASE + slot for slot, name in names.items()}
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=RANKS, special_tokens=special)
    tokenizer = load(folder)
    marked = " 汉 ".join(special) + "<think"
    check(tokenizer, lambda text: oracle.encode(text, allowed_special="all"), start=[], marked=marked)
    assert len(tokenizer.original) == BASE + 256
    assert tokenizer.original.eos_token_id == BASE + 1
    assert chat(tokenizer) == [BASE, ord("a"), BASE + 1]


def test_kimi_skips_only_tokens_marked_special(folder):
    write_kimi(folder)
    assert load(folder).decode(range(BASE, BASE + 256), skip_special_tokens=True) == "".join(KIMI_PLAIN)


def test_kimi_takes_template_from_settings_without_the_file(folder):
    write_kimi(folder, chat_template="{{ pad_token }}", pad_token={"content": "[PAD]"})
    assert chat(load(folder))[0] == BASE
    (folder / "chat_template.jinja").unlink()
    assert chat(load(folder)) == [BASE + 255]


def test_kimi_sees_a_replaced_ranks_file(folder):
    write_kimi(folder)
    assert load(folder).encode("a") == [ord("a")]
    write_kimi(folder, ranks=RANKS | {b"a": ord("b"), b"b": ord("a")})
    assert load(folder).encode("a") == [ord("b")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["tokenization_other.TikTokenTokenizer", None]}}, "how to split"),
        ({"auto_map": None, "kind": "llama"}, "how to split"),
        ({"ranks": {}}, "damaged"),
        ({"ranks": RANKS | {b"a": BASE}}, "damaged"),
        ({"ranks": dict(list(RANKS.items())[:300])}, "ids from 300 to 555"),
        ({"added_tokens_decoder": None}, "must name ids"),
        ({"eos_token": "[END]"}, "gives that no id"),
        ({"added_tokens_decoder": KIMI_SETTINGS["added_tokens_decoder"] | {BASE + 5: {"content": "a"}}}, "another"),
    ],
)
def test_unusable_tiktoken_files_are_refused(folder, changes, message):
    write_kimi(folder, **changes)
    with pytest.raises(EngineError, match=f"{message}.*--tokenizer"):
        load(folder)


def test_lfs_pointer_is_refused(folder):
    write_kimi(folder)
    (folder / "tiktoken.model").write_text("oid sha256:0123\nsize 2795286\n")
    with pytest.raises(EngineError, match="Git LFS pointer"):
        load(folder)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("label", ["TokenizersBackend", "LlamaTokenizerFast", None])
def test_mistral_prefers_tokenizer_json(folder, monkeypatch, label, adds_bos):
    oracle = write_trained(folder, ["<s>", "</s>", "[TOOL_CALLS]"], adds_bos=adds_bos)
    settings = {"tokenizer_class": label, "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder, tokenizer_config=settings, tekken=TEKKEN, config=remote_config("mistral3"))
    # This is where transformers would turn to mistral_common, were it installed.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    tokenizer = load(folder)
    check(tokenizer, lambda text: oracle.encode(text, add_special_tokens=False).ids, start=[0], marked="a[TOOL_CALLS]b")
    assert chat(tokenizer) == [0, oracle.token_to_id("a"), 1]


def test_tekken_alone_matches_tiktoken(folder):
    write_json(folder, tekken=TEKKEN)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    # The special slots come first, and ranks beyond the stated size are unused.
    ranks = {token: rank + 10 for token, rank in RANKS.items() if rank + 10 < BASE - 20}
    special = {name: rank for rank, name in enumerate(TEKKEN_SPECIAL)}
    oracle = tiktoken.Encoding("tekken", pat_str=OTHER_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    tokenizer = load(folder)
    check(tokenizer, lambda text: oracle.encode(text, allowed_special="all"), start=[1], marked="[INST] a[TOOL_CALLS]")
    assert len(tokenizer.original) == BASE - 20
    assert chat(tokenizer) == [1, ord("a") + 10, 2]
    assert tokenizer.decode(range(10), skip_special_tokens=True) == ""


def test_old_tekken_alone_is_refused(folder):
    write_json(folder, tekken={key: TEKKEN[key] for key in ("config", "vocab")})
    with pytest.raises(EngineError, match=r"Add the model's tokenizer\.json"):
        load(folder)


@pytest.mark.parametrize(("asked", "adds_bos"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("kind", ["deepseek_v3", "unheard_of"])
def test_deepseek_keeps_its_pipeline_and_gets_one_bos(folder, kind, asked, adds_bos):
    bos, eos = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
    oracle = write_trained(folder, [bos, eos], adds_bos=adds_bos)
    settings = {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": asked,
        "bos_token": {"__type": "AddedToken", "content": bos, "normalized": True},
        "eos_token": {"__type": "AddedToken", "content": eos, "normalized": True},
        "unk_token": None,
        "legacy": True,
        "chat_template": TEMPLATE,
    }
    write_json(folder, tokenizer_config=settings, config=remote_config(kind))
    tokenizer = load(folder)
    start = [0] if asked else []
    check(tokenizer, lambda text: oracle.encode(text, add_special_tokens=False).ids, start=start, marked=f"a {eos} b")
    assert chat(tokenizer) == [0, oracle.token_to_id("a"), 1]
    assert len(tokenizer.original) == oracle.get_vocab_size()


@pytest.mark.parametrize(
    ("kind", "label", "options"),
    [
        ("llama", "PreTrainedTokenizerFast", {"adds_bos": True}),
        ("llama", "LlamaTokenizer", {"adds_bos": True, "byte_level": False}),
        ("llama", "GPT2Tokenizer", {}),
        ("qwen2", "PreTrainedTokenizerFast", {}),
        ("qwen3", "Qwen2Tokenizer", {}),
        ("qwen3", None, {}),
    ],
)
def test_other_families_match_auto_tokenizer(folder, kind, label, options):
    write_trained(folder, ["<s>", "</s>"], **options)
    settings = {"tokenizer_class": label, "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder, tokenizer_config=settings, config={"model_type": kind})
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    write_json(folder, config=remote_config(kind))
    tokenizer = load(folder)
    assert type(tokenizer.original) is type(oracle)
    for text in [*SAMPLES, "a</s> b"]:
        assert tokenizer.encode(text) == oracle.encode(text)


def test_folder_under_home_needs_no_config(folder, monkeypatch):
    oracle = write_trained(folder, ["<s>"])
    monkeypatch.setenv("HOME", str(folder.parent))
    assert load(f"~/{folder.name}").encode(TEXTS[0]) == oracle.encode(TEXTS[0]).ids


def test_tokenizer_that_needs_its_own_code_is_refused(folder):
    write_trained(folder, ["<s>"])
    write_json(folder, tokenizer_config={"auto_map": {"AutoTokenizer": ["tokenization_other.Other", None]}})
    with pytest.raises(EngineError, match="--tokenizer"):
        load(folder)


def test_missing_or_damaged_vocabulary_is_refused(folder):
    with pytest.raises(EngineError, match="has no tokenizer"):
        load(folder)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(EngineError, match=r"does not load.*--tokenizer"):
        load(folder)


def write_with_byte_fallback(folder):
    trained = json.loads(write_trained(folder, ["<s>", "</s>"], byte_level=False).to_str())
    vocabulary = trained["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    trained["model"]["byte_fallback"] = True
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(trained))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_qwen(folder):
    write_trained(folder, ["<s>", "</s>"])
    write_json(folder, tokenizer_config={"tokenizer_class": "Qwen2Tokenizer"})  # which normalizes


@pytest.mark.parametrize(
    "write",
    [
        write_kimi,
        lambda folder: write_json(folder, tekken=TEKKEN),
        write_qwen,
        lambda folder: write_trained(folder, ["<s>", "</s>"], byte_level=False),
        write_with_byte_fallback,
    ],
)
def test_any_path_through_a_grammars_masks_decodes_to_its_text(folder, write):
    write(folder)
    tokenizer, generator = load(folder), random.Random(0)
    size, (start, *_) = len(tokenizer.original) + 9, tokenizer.encode("a", add_special_tokens=False)
    ends = [size - 8, size - 1]
    compiler = Compiler(read_vocabulary(tokenizer.original.backend_tokenizer).for_model(size, ends))
    for text in [*TEXTS, " <s></s><think>[INST]"] * 3:
        guide = Guide(compiler, Request(id=0, prompt=[], max_tokens=1), f"start: {json.dumps(text)}")
        tokens = [start]
        while True:
            mask = int.from_bytes(guide.mask(), "little")
            if (allowed := [token for token in range(mask.bit_length()) if mask >> token & 1]) == ends:
                break
            tokens.append(generator.choice(allowed))
            guide.advance(tokens[-1])
        assert tokenizer.decode(tokens, skip_special_tokens=True) == "a" + text
