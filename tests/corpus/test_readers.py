import gzip
import json
import os
import struct
import subprocess
import sys
import zlib
from random import Random

import pytest
from corpus.samples import (
    deck,
    edited,
    epub,
    open_document,
    pdf,
    read,
    saved,
    text_of,
    word,
    workbook,
)

from statecache.corpus.contents import MAX_FILE_BYTES, MAX_ROW_CHARS, MAX_TEXT_BYTES
from statecache.corpus.readers import kind_of, read_file

CAFE = "The café opens at nine \u2013 the baker\u2019s bread sells out before ten."
TEXT_FILES = {
    "a.txt": f"{CAFE}\nIt is closed on Mondays.\n",
    "a.md": f"---\ntitle: Hours\n---\n{CAFE}\n",
    "a.html": f"<p>{CAFE}</p>\n<pre>a\nb</pre>",
    "a.tsv": f"day\tnote\nMonday\t{CAFE}\n",
    "a.json": f'[\n{{"text": "{CAFE}"}}\n]',
    "a.jsonl": f'\n{{"text": "{CAFE}"}}\n',
}
PARTS = ("document.xml", "0.xhtml", "content.xml", "sheet1.xml", "slide1.xml")
PACKED_FILES = {
    "a.pdf": lambda: pdf("Ebb.", "Flood."),
    "a.docx": lambda: word("Ebb."),
    "a.epub": lambda: epub("Ebb.", "Flood."),
    "a.odt": lambda: open_document("text", "<text:p>Ebb.</text:p>"),
    "a.xlsx": lambda: saved(workbook(Tides=[["Ebb."]])),
    "a.pptx": lambda: saved(deck(("Ebb.", "Flood."))),
    "a.csv.gz": lambda: gzip.compress(TEXT_FILES["a.tsv"].encode(), mtime=0),
}


def test_every_public_document_yields_its_phrase(public_data):
    expected = json.loads((public_data / "documents/expected.json").read_bytes())
    assert expected
    for entry in expected:
        items = read_file(public_data / "documents" / entry["file"], kind_of(entry["file"]))
        text = " ".join(word for item in items for word in item.text.split())
        assert entry["phrase"] in text, entry["file"]


@pytest.mark.parametrize("name", TEXT_FILES)
def test_encodings_line_ends_gzip_and_the_case_of_a_suffix_change_nothing(tmp_path, name):
    text = TEXT_FILES[name]
    [document], problems = clean = read(tmp_path, name, text)
    assert CAFE in document.text
    assert not problems
    encodings = ["utf-8-sig", "utf-16", "utf-16-be"] + ["cp1252"] * (name != "a.jsonl")
    for encoding in encodings:
        assert read(tmp_path, name, text.replace("\n", "\r\n").encode(encoding)) == clean, encoding
    assert read(tmp_path, name.upper(), text.replace("\n", "\r")) == clean
    assert read(tmp_path, name + ".GZ", gzip.compress(text.encode())) == clean


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Take 5 µg at 20 °C.", "cp1252"),
        ("The yard is 5 m² and costs £12.", "cp1252"),
        ("café", "cp1252"),
        ("Print ~{item~} twice.", "ascii"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Паром уходит в девять.", "cp1251"),
        ("Паром уходит в девять.", "koi8-r"),
        ("Паром уходит в девять.", "cp866"),
        ("Yarın sabah toplantı var, geç kalmayın.", "cp1254"),  # noqa: RUF001
        ("Πλοίο φεύγει στις εννέα.", "cp1253"),
        ("今日は天気がいいです。", "cp932"),
        ("배는 아홉 시에 떠납니다", "cp949"),
    ],
)
def test_a_short_file_is_read_as_it_was_typed(tmp_path, text, encoding):
    assert text_of(tmp_path, "a.txt", text.encode(encoding)) == text


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_named_encoding_is_taken_for_all_that_is_not_unicode(tmp_path, name):
    text = TEXT_FILES[name]
    for encoding in ("mac-roman", "utf-8"):
        content = text.encode(encoding)
        assert read(tmp_path, name, content, encoding="mac-roman") == read(tmp_path, name, text)


def test_a_page_may_declare_its_encoding(tmp_path):
    assert text_of(tmp_path, "a.html", "<meta charset=iso-8859-7>5 μm".encode("greek")) == "5 μm"


@pytest.mark.parametrize("ending", [b"\x92s", b"\xc3"], ids=["stray byte", "cut short"])
@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_damaged_utf8_is_named_and_is_read_when_asked(tmp_path, name, ending):
    content = f"<meta charset=utf-8>{CAFE}\nZo".encode() + ending
    documents, [problem] = read(tmp_path, name, content)
    assert not documents
    assert "it is UTF-8, but line 2 has a stray byte" in problem
    assert CAFE in text_of(tmp_path, name, content, encoding="utf-8")


def test_a_log_loses_its_colours(tmp_path):
    assert text_of(tmp_path, "a.log", "\x1b[1;31mFAIL\x1b[0m pump\n") == "FAIL pump\n"


@pytest.mark.parametrize("name", ["a.docx", "a.epub", "a.odt", "a.xlsx", "a.pptx"])
def test_an_archive_that_swells_is_refused(tmp_path, name):
    def swell(members):
        part = next(it for it in members if it.endswith(PARTS))
        return members | {part: members[part] + "<p>a</p>" * 10**6}

    documents, [problem] = read(tmp_path, name, edited(PACKED_FILES[name](), swell))
    assert not documents
    assert "limit of 200 times its size" in problem


def test_a_pdf_may_be_gzipped(tmp_path):
    content = pdf("Ebb.", "Flood.")
    assert text_of(tmp_path, "a.pdf.gz", gzip.compress(content)) == "Ebb.\fFlood."


def test_a_pdf_that_swells_is_refused(tmp_path):
    stream = b"9 0 obj <</Filter/FlateDecode>> stream\n" + zlib.compress(b"(a) Tj " * 10**6)
    assert "limit of 200 times its size" in read(tmp_path, "a.pdf", pdf("Ebb.") + stream)[1][0]


def test_kinds_go_by_the_last_name_alone():
    assert kind_of("v1.pdf/README") == kind_of(".profile") == kind_of("LICENSE") is not None
    for name in ("a.png", "a.tar.gz", "a.docx.gz", "a.txt.gz.gz", "b/~$draft.docx"):
        assert kind_of(name) is None, name
    names = ("a.md", "a.csv", "a.pdf", "a.docx", "a.html.gz", "a.epub")
    assert [name for name in names if kind_of(name).lines] == ["a.md", "a.csv"]


def test_the_readers_load_no_library_but_that_of_the_file(tmp_path):
    (tmp_path / "README").write_text(CAFE)
    code = """import sys; from statecache.corpus.readers import kind_of, read_file
print(*sys.modules); [text] = read_file("README", kind_of("README")); print(*sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    before, after = ({*line.split()} for line in output.splitlines())
    assert not {"numpy", "chardet", "pypdfium2", "anydoc", "selectolax", "yaml", "csv"} & before
    assert not {"pypdfium2", "anydoc", "selectolax", "yaml", "lxml", "openpyxl", "pptx"} & after


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_blank_file_gives_nothing_and_a_binary_one_is_named(tmp_path, name):
    assert read(tmp_path, name, "") == read(tmp_path, name, " \n\n") == ([], [])
    documents, problems = read(tmp_path, name, bytes(range(256)) * 4)
    assert not documents
    assert problems


@pytest.mark.parametrize("name", PACKED_FILES)
def test_damage_is_a_problem_and_never_an_exception(tmp_path, name):
    rng, intact = Random(0), PACKED_FILES[name]()
    documents, [problem] = read(tmp_path, name, intact[: len(intact) // 3])
    assert not documents
    assert "it is damaged" in problem
    for _ in range(10):
        damaged = bytearray(intact)
        damaged[rng.randrange(len(intact))] ^= 0xFF
        assert any(read(tmp_path, name, bytes(damaged)))


def test_a_fifo_is_named_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    [problem] = read_file(tmp_path / "a.txt", kind_of("a.txt"))
    assert "a pipe" in problem.reason


@pytest.mark.parametrize(
    ("name", "limit"),
    [("a.txt", MAX_TEXT_BYTES), ("a.csv", MAX_TEXT_BYTES), ("a.pdf", MAX_FILE_BYTES)],
)
def test_a_file_over_the_limit_is_refused(tmp_path, name, limit):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limit + 1)
    [problem] = read_file(tmp_path / name, kind_of(name))
    assert f"over the limit of {limit // 10**6:,} MB" in problem.reason


def test_gzip_is_measured_over_all_its_members(tmp_path):
    content = gzip.compress(b" " * 10**6) * (MAX_TEXT_BYTES // 10**6 + 1) + gzip.compress(b"End")
    expected = ([], ["unpacked, it is over the limit of 256 MB; split it"])
    assert read(tmp_path, "a.txt.gz", content) == expected


@pytest.mark.parametrize("size", [MAX_TEXT_BYTES + 1, MAX_FILE_BYTES + 1])
@pytest.mark.parametrize(
    ("name", "member"), [("a.docx", b"word/document.xml"), ("a.epub", b"book/part 0.xhtml")]
)
def test_an_archive_is_refused_by_the_sizes_that_it_declares(tmp_path, name, member, size):
    content = bytearray(PACKED_FILES[name]())
    entry = content.rindex(member) - 46  # in the central directory, where 24 bytes in is the size
    struct.pack_into("<I", content, entry + 24, size)
    documents, [problem] = read(tmp_path, name, bytes(content))
    assert not documents
    assert f"over the limit of {size // 10**6:,} MB" in problem


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.csv", "a,b\n1,%s\n"), ("a.jsonl", '\n{"text": "%s"}'), ("a.json", '[\n{"text": "%s"}]')],
)
def test_a_long_row_is_read_and_one_over_the_limit_is_named(tmp_path, name, template):
    assert len(read(tmp_path, name, template % ("x" * 500_000))[0][0].text) >= 500_000
    expected = ([], ["line 2: the row is over 16,000,000 characters; split it"])
    assert read(tmp_path, name, template % ("x" * MAX_ROW_CHARS)) == expected
