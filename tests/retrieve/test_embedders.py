"""An embedder gives the vectors that sentence-transformers gives, or is refused."""

import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import tokenizers
from onnx import TensorProto, helper, numpy_helper
from support import write_files
from tokenizers import models, pre_tokenizers, processors

from statecache.errors import ModelError
from statecache.files import digest, file_digest
from statecache.retrieve.embedder import Embedder, find_embedder

WORDS = "[UNK] [CLS] [SEP] [PAD] query passage : the ferry leaves at dawn The".split()  # noqa: SIM905
TEXT = "The ferry leaves at dawn"
RNG = np.random.default_rng(0)
TABLE, PLACES = (RNG.standard_normal((rows, 8), np.float32) for rows in (len(WORDS), 600))
WEIGHT, BIAS = (RNG.standard_normal(shape, np.float32) / 3 for shape in ((5, 8), 5))

PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "query: ", "passage": "at "}}}
DENSE = {
    "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    "2_Dense/model.safetensors": safetensors.numpy.save(
        {"linear.weight": WEIGHT, "linear.bias": BIAS}
    ),
}


def modules(*kinds, **pooling):
    steps = enumerate(("Transformer", "Pooling", *kinds))
    listed = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{at}_{kind}" if at else ""}
        for at, kind in steps
    ]
    return {"modules.json": listed, "1_Pooling/config.json": {"include_prompt": True} | pooling}


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(
        models.WordLevel({word: id for id, word in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(4)  # which is not the model's limit
    write_files(folder, {"tokenizer.json": tokenizer.to_str()})


def write(folder, files, numbered_by="position_ids"):
    """A token's vector is the sum of its word's and its position's."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["words"]),
        helper.make_node("Gather", ["places", numbered_by], ["placed"]),
        helper.make_node("Add", ["words", "placed"], ["vectors"]),
    ]
    names = "input_ids", numbered_by
    graph = helper.make_graph(
        nodes,
        "embedder",
        [helper.make_tensor_value_info(name, TensorProto.INT64, [1, None]) for name in names],
        [helper.make_tensor_value_info("vectors", TensorProto.FLOAT, [1, None, 8])],
        [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(PLACES, "places")],
    )
    write_tokenizer(folder)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
    as_saved = {name: it if isinstance(it, bytes) else json.dumps(it) for name, it in files.items()}
    return write_files(folder, as_saved)


def opened(folder, wanted=None):
    return Embedder(find_embedder(str(folder), wanted), 1, bulk=False)


def tokens(text, first=0):
    ids = [1, *map(WORDS.index, text.split()), 2]
    return TABLE[ids] + PLACES[first:][: len(ids)]


def assert_along(vectors, expected):
    expected = np.array(expected) / np.linalg.norm(expected, axis=-1, keepdims=True)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


PLAIN = tokens(TEXT)
CASES = {
    "plain": ({}, PLAIN.mean(0)),
    "dense": (modules("Dense", "Normalize") | DENSE, np.tanh(WEIGHT @ PLAIN.mean(0) + BIAS)),
    "two poolings": (
        modules(pooling_mode_mean_sqrt_len_tokens=True, pooling_mode_max_tokens=True),
        [*PLAIN.max(0), *PLAIN.sum(0) / 7**0.5],
    ),
    "weighted": (modules(pooling_mode="weightedmean"), np.arange(1, 8) @ PLAIN),
    "causal": ({"config.json": {"architectures": ["LlamaForCausalLM"]}}, PLAIN[-1]),
    "roberta": (
        {"config.json": {"model_type": "xlm-roberta", "pad_token_id": 1}},
        tokens(TEXT, first=2).mean(0),
    ),
    "prompt": (PROMPTS, tokens(f"at {TEXT}").mean(0)),
    "unpooled": (PROMPTS | modules(include_prompt=False), tokens(f"at {TEXT}")[2:].mean(0)),
    "lower": ({"sentence_bert_config.json": {"do_lower_case": True}}, tokens(TEXT.lower()).mean(0)),
    "truncated": ({"config_sentence_transformers.json": {"truncate_dim": 3}}, PLAIN.mean(0)[:3]),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_a_text_is_embedded_as_the_embedders_files_say(tmp_path, files, expected):
    assert_along(opened(write(tmp_path, files)).embed(TEXT), [expected])


@pytest.mark.parametrize(
    "files",
    [
        {"sentence_bert_config.json": {"max_seq_length": 6}},
        modules() | {"tokenizer_config.json": {"model_max_length": 6}},
        {"config.json": {"max_position_embeddings": 6}},
    ],
    ids=lambda files: [*files][-1],
)
def test_every_window_has_the_prompt_and_keeps_to_the_embedders_length(tmp_path, files):
    embedder = opened(write(tmp_path, PROMPTS | files))
    windows = "at The ferry leaves", "at at dawn"
    assert_along(embedder.embed(TEXT), [tokens(window).mean(0) for window in windows])
    assert_along(embedder.embed_question("ferry"), tokens("query : ferry").mean(0))


def test_a_longer_max_seq_length_is_used(tmp_path):
    folder = write(tmp_path, {"sentence_bert_config.json": {"max_seq_length": 512}})
    assert_along(opened(folder).embed("dawn " * 510), [tokens("dawn " * 510).mean(0)])


def test_e5_has_its_prompts_also_in_a_copy_of_another_name(tmp_path):
    folder = write(tmp_path / "e5-small-v2", modules("Normalize"))
    copy = shutil.copytree(folder, tmp_path / "copy")
    for embedder in (opened(folder), opened(copy, find_embedder(str(folder)).digest)):
        assert_along(embedder.embed(TEXT), [tokens(f"passage : {TEXT}").mean(0)])
        assert_along(embedder.embed_question(TEXT), tokens(f"query : {TEXT}").mean(0))


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (modules("LayerNorm"), "the module LayerNorm"),
        (modules(pooling_mode="median"), "the pooling median"),
        (modules("Dense") | DENSE | {"2_Dense/config.json": {"use_residual": True}}, "residual"),
        (modules("Dense") | {"2_Dense/config.json": {"bias": True}}, "without 2_Dense/model"),
        ({"sentence_bert_config.json": {"query_length": 32}}, "query_length"),
        ({"modules.json": [{"type": "Dense", "path": "../x"}]}, "does not run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, files, phrase):
    with pytest.raises(ModelError, match=phrase):
        find_embedder(str(write(tmp_path, files)))


def test_a_graph_with_an_unknown_input_is_refused(tmp_path):
    with pytest.raises(ModelError, match="takes task_id"):
        opened(write(tmp_path, {}, numbered_by="task_id"))


def test_the_digest_changes_only_with_the_vectors(tmp_path):
    like_minilm = modules("Normalize") | {
        "sentence_bert_config.json": {"max_seq_length": 256, "do_lower_case": False},
        "tokenizer_config.json": {"model_max_length": 512},
    }
    folder = write(tmp_path, like_minilm)
    names = "model.onnx", "tokenizer.json", "1_Pooling/config.json"
    of_files = digest(*(file_digest(folder / name) for name in names))
    assert find_embedder(str(folder)).digest == of_files
    assert not opened(folder).is_outdated

    write(folder, PROMPTS)
    assert find_embedder(str(folder)).digest != of_files
    as_the_store_was_made = opened(folder, of_files)
    assert as_the_store_was_made.is_outdated
    assert_along(as_the_store_was_made.embed_question(TEXT), PLAIN.mean(0))


def test_search_uses_the_prompts_and_the_dense_layer_also_in_a_snapshot(cli):
    cli.embedder = write(cli.folder / "embedder", modules("Dense") | DENSE | PROMPTS)
    cli.encode({"a.txt": TEXT})
    cli("snapshot", "copy", "--with-models")
    shutil.rmtree(cli.embedder)
    [found] = cli.json("search", "ferry", "--retriever", "dense", "--store", "copy")["sources"]
    pair = [np.tanh(WEIGHT @ tokens(it).mean(0) + BIAS) for it in ("query : ferry", f"at {TEXT}")]
    cosine = np.dot(*pair) / np.linalg.norm(pair, axis=1).prod()
    assert found["score"] == pytest.approx(20 * cosine, abs=0.02)


def test_vectors_made_without_the_embedders_settings_serve_until_encode_renews_them(cli):
    def search(*options):
        return cli("search", "ferry", "--retriever", "dense", "--json", *options)

    cli.embedder = write(cli.folder / "embedder", {})
    cli.encode({"a.txt": TEXT})
    before = search()
    write(cli.embedder, {"sentence_bert_config.json": {"query_length": 32}})
    assert "without their embedder's own settings" in cli("encode").stderr

    (cli.embedder / "sentence_bert_config.json").unlink()
    write(cli.embedder, CASES["truncated"][0])
    assert (outdated := search()).stdout == before.stdout
    assert "`statecache encode` makes them again" in outdated.stderr
    assert cli.json("encode")["chunks"]["encoded"] == 0
    cli.encode({}, "--store", "fresh")
    assert (renewed := search()).stdout == search("--store", "fresh").stdout != before.stdout
    assert "makes them again" not in renewed.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_a_model_saved_by_sentence_transformers_gives_its_vectors(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import torch
    from sentence_transformers.models import Dense, Normalize, Pooling, Transformer
    from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = RobertaConfig(vocab_size=len(WORDS), num_hidden_layers=1, pad_token_id=3, **sizes)
    write_tokenizer(base := tmp_path / "base")
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"), **special)
    tokenizer.save_pretrained(base)
    (roberta := RobertaModel(config).eval()).save_pretrained(base)
    pooling = Pooling(8, ("cls", "weightedmean", "mean_sqrt_len_tokens"), include_prompt=False)
    steps = [Transformer(str(base), max_seq_length=12), pooling, Normalize(), Dense(24, 5)]
    prompts = {"query": "query: ", "document": "passage: the "}
    model = library.SentenceTransformer(modules=steps, prompts=prompts, device="cpu")
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)

    def check():
        embedder, long = opened(folder), f"{TEXT} " * 3
        assert_along(embedder.embed_question(TEXT), model.encode_query(TEXT))
        assert_along(embedder.embed(long)[0], model.encode_document(long))

    class Graph(torch.nn.Sequential):
        def forward(self, ids, mask, positions):
            return self[0](ids, mask, position_ids=positions).last_hidden_state

    check()
    names, ones = ["input_ids", "attention_mask", "position_ids"], torch.ones(3, 1, 4, dtype=int)
    axes = {"input_names": names, "dynamic_axes": {name: {1: "length"} for name in names}}
    torch.onnx.export(Graph(roberta).eval(), (*ones,), folder / "model.onnx", dynamo=False, **axes)
    check()
