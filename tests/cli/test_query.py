import json
import shutil

import numpy as np
import pytest
from support import (
    BACKENDS,
    SMALL_READER,
    Cli,
    json_lines,
    needs_kernels,
    transformers_logprobs,
    write_files,
    write_model,
)

from statecache.model.folder import find_model
from statecache.sample import SAMPLE_CORPUS

QUESTION = "When does the ferry leave the station?"
METHODS = ["picaso-r", "picaso-s", "caso", "soup", "sum", "max", "concat", "piconcat-r", "none"]
EXACT = ("--precision", "fp32", "--trace")


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, forker):
    """Exact states of the sample corpus, after a BOS token and a prefix. Tests only read it."""
    folder = tmp_path_factory.mktemp("stocked")
    model = write_files(
        write_model(folder / "model", bos=True), {"statecache.toml": 'prefix = "Notes:"'}
    )
    shutil.copytree(SAMPLE_CORPUS, folder / "docs")
    cli = Cli(folder, model, forker=forker)
    cli.encode({}, "--codec", "fp32", "--precision", "fp32", "--chunk-tokens", "64")
    return cli


def distance_from_one_pass(cli, answer, with_chunks=True):
    trace = answer["trace"]
    chunks = [token for chunk in trace["chunk_tokens"] for token in chunk if with_chunks]
    tokens = trace["prefix_tokens"] + chunks + trace["prompt_tokens"]
    expected = transformers_logprobs(cli.model, tokens)[-1]
    ids, logprobs = zip(*trace["first_logprobs"], strict=True)
    assert len(ids) == 20
    return max(np.abs(expected[list(ids)] - logprobs).max(), abs(expected.max() - logprobs[0]))


def test_the_json_keeps_to_its_contract(stocked):
    answer = stocked.json("query", QUESTION)
    assert answer.keys() == {
        *("question", "answer", "declined", "confidence", "quote", "compose", "backend"),
        *("sources", "tokens", "timing_ms"),
    }
    assert answer["compose"] == "picaso-r"
    assert 0 < answer["confidence"] <= 1
    assert answer["timing_ms"].keys() == {
        "startup",
        "retrieve",
        "load",
        "compose",
        "first_token",
        "total",
    }
    sources, found = answer["sources"], stocked.json("search", QUESTION)["sources"]
    weights, scores = [source.pop("weight") for source in sources], [s["score"] for s in found]
    for source in found:
        del source["matches"], source["excerpt"]
    assert sources == found
    assert found[0].keys() == {
        *("id", "root", "path", "line", "page", "heading", "metadata", "score", "text"),
        *("cached", "stale"),
    }
    assert scores == sorted(scores, reverse=True)
    assert weights[0] > weights[4] > 0
    assert sum(weights) == pytest.approx(1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_cached_chunk_gives_transformers_logprobs_and_only_the_question_is_read(
    stocked, backend
):
    answer = stocked.json("query", QUESTION, "-k", "1", "--backend", backend, *EXACT)
    trace = answer["trace"]
    assert (answer["backend"], trace["prefix_tokens"][0]) == (backend, 1)
    assert distance_from_one_pass(stocked, answer) < 1e-3
    assert distance_from_one_pass(stocked, answer, with_chunks=False) > 0.02
    assert answer["tokens"]["read"] == len(trace["prompt_tokens"])
    assert answer["tokens"]["reused"] == len(trace["prefix_tokens"] + trace["chunk_tokens"][0])


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_exact_for_one_chunk(stocked, method):
    options = ("--compose", method, "--weighting", "uniform", "--reread", "0")
    answer = stocked.json("query", QUESTION, "-k", "1", *options, *EXACT)
    assert len(answer["trace"]["chunk_tokens"]) == (method != "none")
    assert distance_from_one_pass(stocked, answer) < 1e-3


def test_with_many_chunks_the_methods_differ_and_concat_is_exact(stocked):
    options = ("query", QUESTION, "-k", "4", "--weighting", "uniform", *EXACT)
    answers = {method: stocked.json(*options, "--compose", method) for method in METHODS}
    assert len({str(answer["trace"]["first_logprobs"]) for answer in answers.values()}) == len(
        METHODS
    )
    assert distance_from_one_pass(stocked, answers["concat"]) < 1e-3
    trace = answers["concat"]["trace"]
    text, prompt = sum(map(len, trace["chunk_tokens"])), len(trace["prompt_tokens"])
    read = [answers[m]["tokens"]["read"] - prompt for m in ("soup", "none", "concat", "piconcat-r")]
    assert read == [0, 0, text, 4 * text]
    best = find_model(str(stocked.model)).tokenizer.decode(trace["chunk_tokens"][-1])
    assert best == answers["concat"]["sources"][0]["text"] + "\n\n"


def test_rereading_the_best_chunk_on_top_of_one_other_is_exact(stocked):
    answer = stocked.json("query", QUESTION, "-k", "2", "--reread", "1", *EXACT)
    assert distance_from_one_pass(stocked, answer) < 1e-3
    trace = answer["trace"]
    assert answer["tokens"]["read"] == len(trace["chunk_tokens"][-1] + trace["prompt_tokens"])


def test_named_chunks_are_used_in_order_and_picaso_r_ignores_rotation(stocked):
    ids = [source["id"] for source in stocked.json("search", QUESTION, "-k", "3")["sources"]]

    def logprobs(order):
        answer = stocked.json("query", QUESTION, *(f"--chunk={ids[at]}" for at in order), *EXACT)
        assert [source["id"] for source in answer["sources"]] == [ids[at] for at in order]
        assert [source["weight"] for source in answer["sources"]] == pytest.approx([1 / 3] * 3)
        return [logprob for _, logprob in answer["trace"]["first_logprobs"]]

    first = logprobs([0, 1, 2])
    assert logprobs([1, 2, 0]) == pytest.approx(first, abs=1e-4)
    assert logprobs([1, 0, 2]) != pytest.approx(first, abs=1e-4)


def test_span_decoding_quotes_a_source_and_says_where(stocked):
    answer = stocked.json("query", QUESTION, "--max-tokens", "6")
    quote, text = answer["quote"], answer["sources"][answer["quote"]["source"]]["text"]
    assert answer["answer"] == text[quote["start"] : quote["end"]] != ""
    assert quote["sentence_start"] <= quote["start"] < quote["end"] <= quote["sentence_end"]
    assert 1 <= answer["tokens"]["generated"] <= 6


def test_a_chunk_that_is_hardly_in_the_state_is_not_quoted(stocked, monkeypatch):
    rows = json_lines(
        *({"question": f"Is the station {word}?"} for word in ("fog", "rat", "oil", "key"))
    )
    monkeypatch.setenv("STATECACHE_GAMMA", "100")
    for answer in map(json.loads, stocked("query", "--batch", "-", stdin=rows).stdout.splitlines()):
        weights = [source["weight"] for source in answer["sources"]]
        assert weights[answer["quote"]["source"]] >= 0.02 * weights[0] > weights[-1]


def test_free_decoding_is_greedy_generation(stocked):
    answer = stocked.json(
        "query", QUESTION, "-k", "1", "--decode", "free", "--max-tokens", "4", *EXACT
    )
    trace, tokenizer = answer["trace"], find_model(str(stocked.model)).tokenizer
    tokens = trace["prefix_tokens"] + trace["chunk_tokens"][0] + trace["prompt_tokens"]
    for _ in range(4):
        tokens.append(
            int(transformers_logprobs(stocked.model, tokens)[-1, : tokenizer.size].argmax())
        )
    assert answer["answer"] == tokenizer.decode(tokens[-4:]).strip()


def test_in_a_batch_no_answer_depends_on_another_and_bad_rows_keep_their_place(stocked):
    rows = json_lines({"question": QUESTION, "id": 1}, {"question": "Do puffins nest?"})
    rows += "oops\n" + json_lines({"id": "x", "question": " "}, {"question": QUESTION, "id": 2})
    result = stocked("query", "--batch", "-", "--trace", stdin=rows, exit=3)
    first, other, broken, empty, last = map(json.loads, result.stdout.splitlines())
    assert (first["id"], last["id"], empty["id"], "id" in other) == (1, 2, "x", False)
    assert broken["error"]["message"].startswith("line 3: ")
    assert "empty" in empty["error"]["message"]
    alone = stocked.json("query", QUESTION, "--trace")
    for field in ("answer", "confidence", "trace", "tokens"):
        assert first[field] == last[field] == alone[field]


@needs_kernels
def test_encode_query_and_search_import_nothing_slow(cli, minilm):
    python = ("-X", "importtime", "-m", "statecache")
    write_files(cli.folder, {"a.txt": "The ferry leaves at dawn."})
    cli.env = {"STATECACHE_DEVICE": "auto", "CUDA_VISIBLE_DEVICES": ""}
    encode = "encode", "a.txt", "--model", SMALL_READER
    for arguments in (encode, ("query", "ferry?"), ("search", "ferry?")):
        imported = {
            line.split("|")[-1].strip()
            for line in cli(*arguments, python=python).stderr.splitlines()
        }
        assert "onnxruntime" in imported
        assert not imported & {"torch", "numpy.ma"}


def test_more_chunks_than_there_are_and_none_at_all(cli):
    cli.encode({"a.txt": "The ferry leaves.", "b.txt": "The ferry returns."})
    assert len(cli.json("query", "ferry?", "-k", "10")["sources"]) == 2
    result = cli("query", "zebra?", "--json")
    assert "no chunk matches" in result.stderr
    assert (json.loads(result.stdout)["answer"], json.loads(result.stdout)["sources"]) == ("", [])
    assert "no document matches --path" in cli("query", "ferry?", "--path", "*.md").stderr


def test_control_tokens_in_text_stay_text(cli):
    cli.encode({"a.txt": "The ferry <|endoftext|> leaves <s> {question}."})
    trace = cli.json("query", "ferry <|endoftext|> {0}?", "--trace")["trace"]
    tokenizer = find_model(str(cli.model)).tokenizer
    assert not set(tokenizer.control_ids) & {*trace["chunk_tokens"][0], *trace["prompt_tokens"]}
    assert tokenizer.decode(trace["prompt_tokens"]) == "Question: ferry <|endoftext|> {0}?\nAnswer:"


@pytest.mark.parametrize(
    ("arguments", "exit", "phrase"),
    [
        ([" "], 2, "empty"),
        ([], 2, "question"),
        (["a", "--batch", "-"], 2, "either"),
        (["word " * 20_000], 2, "limit is 8,000"),
        ([b"caf\xe9"], 2, "UTF-8"),
        (["--batch", "nowhere.jsonl"], 1, "nowhere.jsonl"),
        (["a", "--store", "nowhere"], 10, "statecache encode"),
        (["a", "-k", "0"], 2, "-k"),
        (["a", "--chunk", "nope"], 1, "no chunk nope"),
        (["a", "--chunk", "x", "-k", "2"], 2, "-k does not apply"),
        (["a", "--compose", "concat", "--reread", "1"], 2, "--reread"),
        (["a", "--compose", "max", "--weighting", "retriever"], 2, "--weighting"),
        (["a", "--retriever", "dense"], 2, "without an embedder"),
        (["a", "--temprature", "1"], 2, "--temprature"),
    ],
)
def test_bad_input_gets_one_clear_line(stocked, arguments, exit, phrase):
    assert phrase in stocked.fails("query", *arguments, exit=exit)


@pytest.mark.parametrize("decode", ["span", "free"])
def test_sampling_varies_with_the_seed_and_repeats_with_it(stocked, decode):
    def sampled(seed):
        options = ("--decode", decode, "--max-tokens", "4", "--temperature", "5", "--seed", seed)
        return stocked("query", "Who?", "-q", "--chunk", chunk, *options).stdout

    chunk = stocked.json("search", "ferry")["sources"][0]["id"]
    assert sampled("1") == sampled("1") != sampled("2")
    assert "--temperature" in stocked.fails("query", "Who?", "--seed", "1", exit=2)


def test_an_output_file_is_written_whole_or_left_alone(stocked, tmp_path):
    file = tmp_path / "answer.txt"
    assert stocked("query", "ferry?", "-q", "-o", file).stdout == ""
    expected = stocked("query", "ferry?", "-q").stdout
    assert file.read_text() == expected
    stocked.fails("query", "ferry?", "--chunk", "nowhere", "-o", file, exit=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == [expected]
