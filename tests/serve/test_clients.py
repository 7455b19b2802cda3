"""The official clients of OpenAI's API and of MCP."""

import asyncio
import os
import sys

import openai
import pytest
from mcp import Client, StdioServerParameters

QUESTION = "When does the ferry leave?"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    {"role": "assistant", "content": "The keeper."},
    {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
]


@pytest.fixture
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=direct) as opened:
        yield opened


@pytest.mark.parametrize("decode", ["span", "free"])
def test_a_completion_is_the_answer_to_the_last_message_streamed_or_not(server, client, decode):
    expected = server("/query", {"question": QUESTION, "max_tokens": 9, "decode": decode})
    [model] = client.models.list()
    request = {"model": model.id, "messages": MESSAGES, "max_completion_tokens": 9, "top_p": 1}
    request["extra_body"] = {"decode": decode}

    whole = client.chat.completions.create(**request)
    [choice], tokens = whole.choices, expected["tokens"]
    assert (choice.message.content, whole.sources) == (expected["answer"], expected["sources"])
    assert choice.finish_reason == ("length" if tokens["generated"] == 9 else "stop")
    assert whole.usage.prompt_tokens_details.cached_tokens == tokens["reused"] > 0

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, **streamed)
    pieces = [chunk.choices[0].delta.content for chunk in chunks[1:-1]]
    assert len(pieces) > 1 or decode == "span"  # which may quote a single word
    assert "".join(pieces) == expected["answer"]
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (choice.finish_reason, whole.usage)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"messages": MESSAGES[:1]}, "question is empty"),
        ({"extra_body": {"k": 500}}, "at most 128"),
        ({"stop": ["a", "b"]}, "only one stop"),
        ({"n": 2}, "malformed"),
        ({"extra_body": {"compose": "mean-kv"}}, "has none"),
    ],
    ids=str,
)
def test_a_bad_completion_request_raises_the_clients_own_error(client, stream, fields, phrase):
    with pytest.raises(openai.BadRequestError, match=phrase):
        client.chat.completions.create(
            **{"model": "x", "messages": MESSAGES} | fields, stream=stream
        )


def test_a_clients_usual_ceiling_is_accepted_and_it_learns_why_nothing_was_found(client):
    request = {"model": "x", "messages": MESSAGES, "max_tokens": 4096, "seed": -1}
    completion = client.chat.completions.create(**request, extra_body={"path": "absent"})
    assert "no document matches" in completion.warnings[0]


def test_a_declined_completion_says_so_in_words_streamed_or_not(client):
    request = {"model": "x", "messages": MESSAGES, "max_tokens": 1}
    assert not client.chat.completions.create(**request).declined
    request["extra_body"] = {"min_confidence": 1}
    whole = client.chat.completions.create(**request)
    [choice], best = whole.choices, whole.sources[0]
    assert (whole.declined, whole.quote, choice.finish_reason) == (True, None, "stop")
    assert choice.message.content.startswith("The documents do not seem to answer this.")
    assert f"\n- {best['path']}" in choice.message.content
    assert "heading" in best
    *chunks, last = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert last.declined


def test_mcp_offers_search_and_query(server):
    command = ["-m", "statecache", "mcp", "--store", str(server.cli.store), "--max-tokens", "3"]

    async def ask():
        process = StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
        async with Client(process) as client:
            return (
                (await client.list_tools()).tools,
                await client.call_tool("search", {"question": QUESTION, "path": "ferry*"}),
                await client.call_tool("query", {"question": QUESTION, "k": 2}),
                await client.call_tool("query", {"question": " "}),
                await client.call_tool("query", {"question": QUESTION, "path": "absent"}),
            )

    tools, found, answer, empty, declined = asyncio.run(ask())
    assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [
        ("search", True),
        ("query", True),
    ]
    assert found.structured_content == server("/search", {"question": QUESTION, "path": "ferry*"})
    expected = server("/query", {"question": QUESTION, "k": 2, "max_tokens": 3})
    assert answer.structured_content["answer"] == expected["answer"]
    assert "message" not in answer.structured_content
    assert declined.structured_content["declined"]
    assert "do not seem to answer this" in declined.content[0].text
    assert empty.is_error
    assert "question is empty" in empty.content[0].text


def test_mcp_needs_a_store(cli):
    assert "no store" in cli.fails("mcp", exit=10)


def test_mcp_ends_on_a_signal_while_its_stdin_is_open(cli):
    cli.encode({"a.txt": "The ferry leaves."})
    with cli.start("mcp") as process:
        process.stdin.write('{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 130
