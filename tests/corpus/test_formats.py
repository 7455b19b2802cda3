import json

import docx
import pytest
from corpus.samples import SCAN, XHTML, epub, pdf, read, saved, zipped
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls


def test_a_pdf_keeps_its_blank_pages_so_that_numbers_hold(tmp_path):
    content = pdf("", "The ferry is a cata-\nmaran.\nIt is red.", "", r"A form\014feed.", "")
    [document], problems = read(tmp_path, "a.pdf", content)
    pages = [" ".join(page.split()) for page in document.text.split("\f")]
    assert pages == ["", "The ferry is a catamaran. It is red.", "", "A form feed.", ""]
    assert (document.paged, problems) == (True, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pdf(SCAN, SCAN), "it is scanned"),
        (pdf("Secret.", locked=True), "locked with a password"),
        (pdf(""), "it has no text"),
        (b"<html>Not found</html>", "is not PDF"),
    ],
    ids=["scanned", "locked", "blank", "misnamed"],
)
def test_a_pdf_without_text_says_why(tmp_path, content, cause):
    documents, [problem] = read(tmp_path, "a.pdf", content)
    assert not documents
    assert cause in problem


def test_scanned_pages_among_typed_ones_are_named_but_a_cover_is_not(tmp_path):
    [document], [problem] = read(tmp_path, "a.pdf", pdf("Typed.", SCAN, SCAN))
    assert document.text == "Typed.\f\f"
    assert "pages 2, 3" in problem
    assert read(tmp_path, "b.pdf", pdf(SCAN, "Typed."))[1] == []


def test_docx_keeps_tables_where_they_stand(tmp_path):
    source = docx.Document()
    source.core_properties.title = "Boats"
    source.sections[0].header.paragraphs[0].text = "Harbour office"
    source.add_heading("Fares", 2)
    table = source.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Adult"
    table.cell(0, 2).text = "4"
    table.cell(1, 1).text = "Child\nor dog"
    table.cell(1, 2).add_table(1, 1).cell(0, 0).text = "2"
    source.add_paragraph("Pay aboard.", "List Bullet")
    [document], problems = read(tmp_path, "a.docx", saved(source))
    assert document.text.split("\n\n") == [
        "Harbour office",
        "## Fares",
        "| Adult | Adult | 4 |\n|  | Child or dog | | 2 | |",
        "- Pay aboard.",
    ]
    assert (json.loads(document.metadata), problems) == ({"title": "Boats"}, [])


def test_docx_reads_as_if_tracked_changes_were_accepted(tmp_path):
    source = docx.Document()
    control = f"""<w:sdt {nsdecls("w")}><w:sdtContent><w:p>
        <w:hyperlink><w:r><w:t>Leaves</w:t><w:tab/></w:r></w:hyperlink>
        <w:del><w:r><w:delText>early</w:delText><w:br/></w:r></w:del>
        <w:moveFrom><w:r><w:t>soon</w:t></w:r></w:moveFrom>
        <w:ins><w:r><w:t>late.</w:t></w:r></w:ins></w:p></w:sdtContent></w:sdt>"""
    source.element.body.insert(0, parse_xml(control))
    assert read(tmp_path, "a.docx", saved(source))[0][0].text == "Leaves late."


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "locked"), (zipped({"a.txt": "Text"}), "is not DOCX")],
    ids=["locked", "another archive"],
)
def test_what_is_no_plain_docx_is_named(tmp_path, content, cause):
    assert cause in read(tmp_path, "a.docx", content)[1][0]


def test_html_keeps_its_structure_and_drops_scripts_and_navigation(tmp_path):
    page = """<title> The  harbour </title><style>p {}</style><nav>Home</nav>
        <div role="navigation">Menu</div><ul><li><a hreflang="fr">French</a></ul>
        <div class="navheader"><table><tr><td>Chapter 8<td>Next</table></div>
        <h1><span>Fer</span>ries</h1><script>track()</script><!-- draft -->
        <p>Fish &amp; <b>chips</b>,
           daily.<br>No dogs.<p hidden>Old</p><p style="display: none">Older</p>
        <ul><li>One<li><p>Two</p><li></ul>After<pre>a\n  b</pre>
        <table><tr><th>Day<th>Boat<th>Note<tr><td><p>Mon</p><td><td>Late<tr><td></table>"""
    [document], _ = read(tmp_path, "a.html", page)
    assert document.text.split("\n\n") == [
        "# Ferries",
        "Fish & chips, daily.\nNo dogs.",
        "- One",
        "- Two",
        "After",
        "```\na\n  b\n```",
        "| Day | Boat | Note |\n| Mon | | Late |",
    ]
    assert json.loads(document.metadata) == {"title": "The harbour"}


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<table><tr><td><h1>A</h1><p>B</p><td>C</table>", "# A\n\nB\n\nC"),
        ("<div>" * 3000 + "Deep", "Deep"),
        (XHTML.format('<script src="a.js"/>One<br/>two'), "One\ntwo"),
        ('<body style="display:none">Shown by a script', "Shown by a script"),
        ("<style>#app{display:none}</style><div id=app>Shown too", "Shown too"),
    ],
    ids=["a table for layout", "unclosed tags", "xhtml", "hidden body", "hidden page"],
)
def test_odd_html_keeps_its_text(tmp_path, page, text):
    assert read(tmp_path, "a.htm", page)[0][0].text == text


@pytest.mark.parametrize(
    "page",
    ["<div>" * 20_001, "<b><span></x>" * 10_001, "<i>" * 15_000 + "<br>" * 30_000],
    ids=["blocks", "inline", "long and deep"],
)
def test_html_too_deep_to_parse_in_linear_time_is_refused(tmp_path, page):
    assert "20,000 deep" in read(tmp_path, "a.html", page)[1][0]


def test_tags_that_close_themselves_are_not_counted_as_deep(tmp_path):
    [document], _ = read(tmp_path, "a.html", "<table>" + "<tr><td><font>a" * 11_000)
    assert document.text.count("| a |") == 11_000


def test_epub_follows_its_spine(tmp_path):
    [document], problems = read(tmp_path, "a.epub", epub("<h1>Ebb</h1>", "<p>Café</p>", "Flood"))
    assert (document.text, problems) == ("# Ebb\n\nCafé\n\nFlood", [])
    assert json.loads(document.metadata) == {"title": "Tides", "author": "A. Gull"}


def test_a_missing_chapter_is_named_and_the_others_are_kept(tmp_path):
    book = epub("Ebb", "Flood", changes={"book/part 0.xhtml": None})
    [document], [problem] = read(tmp_path, "a.epub", book)
    assert document.text == "Ebb"
    assert "part 0.xhtml is missing" in problem


@pytest.mark.parametrize(("path", "locked"), [("book/part%200.xhtml", True), ("a.otf", False)])
def test_an_epub_is_locked_if_its_chapters_are_encrypted(tmp_path, path, locked):
    changes = {"META-INF/encryption.xml": f'<e><CipherReference URI="{path}"/></e>'}
    documents, problems = read(tmp_path, "a.epub", epub("Ebb", changes=changes))
    assert (not documents, "locked" in "".join(problems)) == (locked, locked)


@pytest.mark.parametrize(
    "front",
    [
        "---\ntitle: Tides\ndate: 2024-05-01\ntags: [sea]\n---\n",
        "\ufeff--- \r\ntitle: Tides\r\ndate: 2024-05-01\r\ntags: [sea]\r\n...\r\n",
        '+++\ntitle = "Tides"\ndate = 2024-05-01\ntags = ["sea"]\n+++\n',
    ],
    ids=["yaml", "from Windows", "toml"],
)
def test_front_matter_becomes_metadata_and_lines_keep_their_numbers(tmp_path, front):
    [document], _ = read(tmp_path, "a.md", front + "Line six.\n---\n")
    assert document.text == "\n" * 5 + "Line six.\n---\n"
    assert json.loads(document.metadata) == {
        "title": "Tides",
        "date": "2024-05-01",
        "tags": ["sea"],
    }


@pytest.mark.parametrize(
    "text",
    [
        "---\nProse between rules.\n---\nMore.",
        "---\ntitle: Tides: a life\n---\nMore.",
        "---\ndate: 2024-13-45\n---\nMore.",
        "---\na: &a [1]\nb: [*a, *a]\n---\nMore.",
        "---\ntitle: Never closed\n",
        "---\ntitle: Nothing else\n---\n",
    ],
)
def test_front_matter_that_cannot_be_used_stays_in_the_text(tmp_path, text):
    [document], problems = read(tmp_path, "a.md", text)
    assert (document.text, document.metadata, problems) == (text, None, [])
