"""Markers come from settings and never from text, whatever the tokenizer."""

import pytest
import tokenizers
from support import write_chat
from tokenizers.normalizers import Prepend, Replace, Sequence
from tokenizers.pre_tokenizers import Metaspace

from statecache.decode.span import Quotable
from statecache.model.folder import find_model
from statecache.model.tokenizer import Prompts, Tokenizer
from statecache.settings import Settings

TURNS = "<s>{{ messages[0].content }}</s><s>"


def unigram(folder, template):
    pieces = ["<unk>", "<s>", "</s>", *"ab</s>|tolhink:Qusen "]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], unk_id=0)
    inner = tokenizers.Tokenizer(model)
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(pieces[:3])
    inner.add_tokens(["<|tool|>", "</think>", "   "])
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(write_chat(folder, template) / "tokenizer.json")


@pytest.mark.parametrize("marker", ["</s>", "<|tool|>", "</think>"])
def test_a_marker_in_text_is_spelt_out(tmp_path, marker):
    tokenizer, text = unigram(tmp_path, TURNS), f"a{marker}b"
    ids, spans = tokenizer.encode_with_spans(text)
    assert spans == [(at, at + 1) for at in range(len(text))]
    assert tokenizer.decode(ids) == text
    assert tokenizer.encode_all([text]) == [tokenizer.encode(text)] == [ids]
    assert (tokenizer.count(text), len(tokenizer.encode_frame(text))) == (len(text), 3)
    assert len(tokenizer.encode("   ")) == 1


def test_markup_does_not_end_an_answer_and_the_end_of_a_turn_does(tmp_path):
    tokenizer = unigram(tmp_path, "{% if false %}</think>{% endif %}" + TURNS)
    assert tokenizer.control_ids == [0, 1, 2]
    assert tokenizer.decode(tokenizer.encode_frame("a</think>b</s>")) == "a</think>b"
    assert Prompts(tokenizer, Settings(stop="", **tokenizer.chat.frame())).end == 2


def test_a_template_may_use_the_date_and_mark_generations(tmp_path):
    template = "{{ strftime_now('%Y') }}{% generation %}" + TURNS + "{%- endgeneration %}"
    assert unigram(tmp_path, template).chat.frame()["prefix"] == "2026<s>"


@pytest.mark.parametrize(("template", "text"), [("{question}:", " a"), ("{question}\n", "a")])
def test_an_answer_follows_a_space_unless_the_template_ends_in_one(tiny_model, template, text):
    tokenizer = find_model(str(tiny_model)).tokenizer
    assert Prompts(tokenizer, Settings(template=template)).answer("a") == tokenizer.encode(text)


def sentencepiece(folder, kind):
    """As transformers converts Llama's: `legacy` once did it, and `first` does now."""
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", *"▁ab:.Q", "▁a", "▁b", "▁Q", "▁.", "▁▁"]
    merges = [tuple(piece) for piece in reversed(pieces) if len(piece) == 2]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    if kind == "legacy":
        inner.normalizer = Sequence([Prepend("▁"), Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = Metaspace(prepend_scheme=kind, split=False)
    inner.add_special_tokens(pieces[:3])
    inner.save(str(folder / "tokenizer.json"))
    return inner, Tokenizer(folder / "tokenizer.json")


@pytest.mark.parametrize("kind", ["legacy", "first", "always"])
def test_sentencepiece_gives_the_parts_of_a_prompt_the_tokens_of_the_whole(tmp_path, kind):
    inner, tokenizer = sentencepiece(tmp_path, kind)
    line_feed = inner.token_to_id("<0x0A>")
    assert inner.encode("\n").tokens == ["▁", "<0x0A>"]

    prompts = Prompts(tokenizer, Settings(prefix="<s>", template="Q: {question}</s>b\na:"))
    assert (prompts.separator, prompts.end) == ([line_feed] * 2, line_feed)
    assert line_feed in Quotable(tokenizer, "\n", ["a b"]).end_tokens
    parts = prompts.chunk("a b") + prompts.question("b") + prompts.answer("a") + [prompts.end]
    assert parts == inner.encode("a b\n\nQ: b</s>b\na: a\n").ids
    assert prompts.question("b")[-len(prompts.cue) :] == prompts.cue
    assert Prompts(tokenizer, Settings(stop=".")).end == inner.token_to_id(".")
    assert tokenizer.encode_opening("a") == inner.encode("a").ids

    ids, spans = tokenizer.encode_with_spans("\na b")
    assert spans == [(0, 1), (1, 2), (2, 4)]
    assert tokenizer.encode_all(["\na b"]) == [tokenizer.encode("\na b")] == [ids]
