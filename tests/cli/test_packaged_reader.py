"""The default model with its real weights, on the native kernels."""

import pytest
from support import needs_kernels

from statecache.errors import DownloadError
from statecache.model.folder import find_model

pytestmark = needs_kernels


@pytest.fixture(scope="module", autouse=True)
def _downloaded(minilm):
    try:
        find_model("reader")
    except DownloadError:
        pytest.skip("the reader's base cannot be downloaded")


def test_the_demo_gives_a_fact_a_command_a_no_and_declines_the_last(cli):
    fact, how_to, no, unanswerable = answers = cli.json("demo")["answers"]
    assert fact["answer"] == "7410"
    assert "stowage restore latest --only projects/report.txt \\\n    --to" in how_to["answer"]
    assert no["answer"].startswith("No. Members may not use the lathe")
    assert [answer["declined"] for answer in answers] == [False, False, False, True]
    assert (unanswerable["answer"], unanswerable["quote"]) == ("", None)
    assert unanswerable["sources"]
    for answer in answers[:3]:
        quote = answer["quote"]
        source = answer["sources"][quote["source"]]
        assert answer["answer"].endswith(source["text"][quote["start"] : quote["end"]])
        assert (answer["backend"], source["cached"]) == ("native", True)
        assert source["heading"]
