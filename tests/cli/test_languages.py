"""Documents and questions that are not in English."""

import shutil

import pytest
from support import Cli

from statecache.answer import FOREIGN_PASSAGE, FOREIGN_QUESTION
from statecache.errors import DownloadError
from statecache.model.folder import ASSETS
from statecache.retrieve.embedder import find_embedder
from statecache.settings import MULTILINGUAL_EMBEDDER

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import statecache.cli as cli; cli.main()"
ENGLISH = {"light.txt": "The lighthouse was built in 1871 by Thomas Allen, after a storm."}
OTHERS = {
    "de.txt": "Die Fähre Greta wurde 1902 gebaut und legt um sieben Uhr ab.",
    "zh.txt": "烤面包需要面粉、酵母和水。",
}


def test_encode_points_to_the_preset_once_and_only_for_other_languages(cli, minilm):
    cli.embedder = minilm
    cli.encode(ENGLISH | {"ports.csv": "name,port\nJosé,80\n"})
    for name, text, is_hinted in (("a", "The tide turns.", False), ("b", OTHERS["de.txt"], True)):
        (cli.folder / f"docs/{name}.txt").write_text(text, "utf-8")
        assert ("--embedder multilingual" in cli("encode").stderr) == is_hinted
    assert "multilingual" not in cli("encode").stderr


def test_a_packaged_model_declines_and_says_why_unless_it_is_told_to_answer(tmp_path, forker):
    cli = Cli(tmp_path, "builtin", forker=forker)
    cli.encode(ENGLISH | OTHERS)
    eager = ("--min-confidence", "0.0001")
    for question, path, reason in (
        ("Greta built?", "de.txt", FOREIGN_PASSAGE),
        ("Wann baute Thomas Allen?", "light.txt", FOREIGN_QUESTION),
    ):
        found = cli.json("query", question, "-k", "1", "--path", path, *eager)
        assert (found["answer"], found["declined"], found["reason"]) == ("", True, reason)
        assert cli.json("query", question, "--min-confidence", "0")["answer"]
    shown = cli("query", "Wann wurde Greta gebaut?").stdout
    assert shown.startswith(FOREIGN_PASSAGE)
    assert OTHERS["de.txt"] in shown
    assert cli("query", "When was the lighthouse built?", "-q").stdout == "1871\n"


def test_a_model_in_a_folder_declines_by_its_own_settings(tmp_path, forker):
    cli = Cli(tmp_path, str(shutil.copytree(ASSETS / "builtin", tmp_path / "mine")), forker=forker)
    cli.encode(OTHERS)
    asked = ("query", "Wann wurde Greta gebaut?", "--min-confidence", "0.0001")
    assert cli.json(*asked)["reason"] == FOREIGN_PASSAGE
    (tmp_path / "statecache.toml").write_text("english_only = false")
    assert cli.json(*asked)["answer"]


def test_an_arabic_word_is_found_whatever_is_joined_to_it(cli):
    cli.encode({"library.txt": "وبالمكتبات", "ship.txt": "السفينة", "job.txt": "الوظيفة"})
    assert cli.paths("وظيفة") == ["job.txt"]  # whose first letter is also the word "and"
    assert cli.paths("مكتبة") == ["library.txt"]


@pytest.mark.slow
def test_the_preset_searches_across_languages_without_torch(cli):
    try:
        find_embedder(MULTILINGUAL_EMBEDDER)
    except DownloadError:
        pytest.skip("the multilingual embedder cannot be downloaded")
    cli.embedder = "multilingual"
    cli.encode(ENGLISH | OTHERS, python=("-c", WITHOUT_TORCH))
    assert cli.paths("What is the recipe for a loaf?")[0] == "zh.txt"
    assert cli.paths("¿Qué pasó tras la tormenta?", "--config", "multilingual")[0] == "light.txt"
    assert cli.paths("Wann wurde Allen geboren?", "--retriever", "bm25") == ["light.txt"]
