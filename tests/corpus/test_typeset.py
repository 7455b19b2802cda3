"""Text is read as it is printed: raised, struck, numbered, merged or in columns."""

import docx
import pytest
from corpus.samples import edited, epub, open_document, pdf, read, saved, text_of, word
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

HTML = {
    "10<sup>6</sup> or 10<sup>-3</sup>": "10^6 or 10^-3",
    "2<sup>n+1</sup> and 2<sup>2<sup>k</sup></sup>": "2^(n+1) and 2^(2^k)",
    "It cost 48.<sup><a>2</a></sup> <sup>3</sup>10 left.": "It cost 48.^2 3 10 left.",
    "H<sub>2</sub>O on the 1<sup>st</sup><sup></sup>": "H2O on the 1st",
    "101<sub>2</sub> and 2<sup>1</sup>/<sub>2</sub>": "101_2 and 2 1/2",
    "2<math><mfrac><mn>1</mn><mrow><mi>a</mi><mo>+</mo><mn>4</mn></mrow></mfrac>": "2 1/(a+4)",
    "<del>4</del><s>5</s><i style='text-decoration: line-through'>6</i><ins>7</ins>": "7",
    "<style>.x,.y{display:none} @media print{.z{display:none}} .y.on{display:block}</style>"
    "<p class=x>A<p class=y>B<p class=z>C": "B\n\nC",
    "<style>.c1{vertical-align:super}</style>10<span class=c1>6</span>, "
    "101<span style='vertical-align: sub'>2</span>": "10^6, 101_2",
    "<style>p.x,p.y,.off{display:none} p.y.on{display:block}"
    "@media(min-width:9px){.md{display:flex}}</style>"
    "<p class=x>A<p class='y on'>B<p class='off md'>C<div class=x>D": "B\n\nC\n\nD",
    "<span style='display:block'>12</span><span style='display: block'>34</span>": "12\n34",
    "<ol reversed><li>A<li>B</ol><ol style='list-style:upper-alpha'><li>C": "2. A\n1. B\n\nA. C",
    "<table><tr><td rowspan=2><img><th>Tip<tr><td colspan=2>Save.": "| | Tip |\n| | Save. |",
    "<ruby>東<rp>(<rt>とう<rp>)</ruby>京": "東京",
    "<ol start=3><li>A<ol type=i><li value=4>B</ol><li>C</ol>": "3. A\n\niv. B\n\n4. C",
    "<table><tr><th colspan=3>Fares<tr><td rowspan=2>N<td colspan=2>Free<tr><td>1<td>2</table>": (
        "| Fares |\n| N | Free | Free |\n| N | 1 | 2 |"
    ),
}


@pytest.mark.parametrize("page", HTML)
def test_html(tmp_path, page):
    assert text_of(tmp_path, "a.html", page) == HTML[page]


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def math(tag, **parts):
    inner = "".join(f"<m:{it}><m:r><m:t>{text}</m:t></m:r></m:{it}>" for it, text in parts.items())
    return f"<m:oMath><m:{tag}>{inner}</m:{tag}></m:oMath>"


RAISED = '<w:vertAlign w:val="superscript"/>'
AT = '<w:position w:val="{}"/><w:vertAlign w:val="baseline"/>'.format
RUNS = {
    "10^23 is 101_2": run("10")
    + run("2", AT(8))
    + run("3", AT(8))
    + run(" is 101")
    + run("2", AT(-2)),
    "Beside a picture: 100": run("Beside a picture: 1", AT(6)) + run("00", AT(6)),
    "10^12 l": run("10", "<w:b/>") + run("1", RAISED) + run("2", RAISED) + run(" l", "<w:i/>"),
    "55": run("40", "<w:strike/>") + run("0", "<w:vanish/>") + run("55", '<w:vanish w:val="0"/>'),
    "Shown": run("Shown") + run("Not", '<w:rStyle w:val="Aside"/>'),
    "2 1/(a+4)": run("2") + math("f", num="1", den="a+4"),
    "5μm ≥": run("5")
    + '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>'
    + run("m ")
    + run("³", '<w:rFonts w:ascii="Symbol"/>'),
    "10^6": math("sSup", e="10", sup="6"),
    "東": f"""<w:r><w:ruby><w:rt>{run("とう")}</w:rt>
        <w:rubyBase>{run("東")}</w:rubyBase></w:ruby></w:r>""",
}


def test_docx_runs(tmp_path):
    source = docx.Document()
    source.styles.add_style("Aside", docx.enum.style.WD_STYLE_TYPE.CHARACTER).font.hidden = True
    source.element.body[:0] = [
        parse_xml(f"<w:p {nsdecls('w', 'm')}>{runs}</w:p>") for runs in RUNS.values()
    ]
    assert text_of(tmp_path, "a.docx", saved(source)).split("\n\n") == [*RUNS]


def strict(members):
    def renamed(text):
        for part in ("wordprocessingml", "officeDocument"):
            old = f"schemas.openxmlformats.org/{part}/2006"
            text = text.replace(old, f"purl.oclc.org/ooxml/{part}")
        return text

    return {name: renamed(text) for name, text in members.items()}


@pytest.mark.parametrize("saving", [dict, strict])
def test_docx_keeps_its_numbers_and_whole_rows(tmp_path, saving):
    source = docx.Document()
    source.add_heading("Start", 1)
    for step in ("Untie", "Row"):
        source.add_paragraph(step, "List Number")
    table = source.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "North"
    table.cell(0, 1).text, table.cell(1, 1).text = "3", "5"
    source.sections[0].footer.paragraphs[0].text = "Harbour office"
    assert text_of(tmp_path, "a.docx", edited(saved(source), saving)).split("\n\n") == [
        "# Start",
        "1. Untie",
        "2. Row",
        "| North | 3 |\n| North | 5 |",
        "Harbour office",
    ]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("a.html", "<p>Flood</p>"),
        ("a.mht", "MIME-Version: 1.0\nContent-Type: text/html\n\n<p>Flood</p>"),
        ("a.rtf", r"{\rtf1 Flood}"),
        ("a.docx", word("Flood").decode("latin-1")),
    ],
    ids=["html", "mht", "rtf", "docx"],
)
def test_docx_reads_an_embedded_part_where_it_stands(tmp_path, name, part):
    def embed(members):
        main, links = "word/document.xml", "word/_rels/document.xml.rels"
        kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/aFChunk"
        link = f'<Relationship Id="x" Type="{kind}" Target="/word/{name}"/></Rel'
        return members | {
            main: members[main].replace("<w:body>", '<w:body><w:altChunk r:id="x"/>'),
            links: members[links].replace("</Rel", link),
            f"word/{name}": part,
        }

    assert text_of(tmp_path, "a.docx", edited(word("Ebb"), embed)) == "Flood\n\nEbb"


def test_odt(tmp_path):
    properties = {
        "up": 'style:text-position="super 58%"',
        "hidden": 'text:display="none"',
        "bold": 'fo:font-weight="bold"',
    }
    styles = "".join(
        f'<style:style style:name="{name}" style:family="text">'
        f"<style:text-properties {it}/></style:style>"
        for name, it in properties.items()
    )
    span = '<text:span text:style-name="{}">{}</text:span>'.format
    body = f"""<text:h text:outline-level="2">Tank</text:h>
        <text:p>1{span("bold", 0)}{span("up", 6)}{span("hidden", 7)}<text:s/>litres</text:p>"""
    content = open_document("text", body, styles)
    assert text_of(tmp_path, "a.odt", content) == "## Tank\n\n10^6 litres"


def test_rtf(tmp_path):
    content = (
        r"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0\fcharset0 A;}{\f1\fcharset204 B;}}"
        r"1\b 0\b0\super 6\nosupersub  caf\'e9 {\f1 \'e4\'e0}{\v no}{\deleted no} C:\\b\par}"
    )
    assert text_of(tmp_path, "a.rtf", content) == "10^6 café да C:\\b"


def lines(x, *texts):
    return [(x, 700 - 14 * at, text) for at, text in enumerate(texts)]


LEFT = ["The ferry leaves the north", "quay at nine and comes", "back before it gets dark."] * 3
RIGHT = ["Dogs may travel on the", "upper deck if they are kept", "on a lead at all times."] * 3
PAGES = {
    "columns": (
        [it for pair in zip(lines(72, *LEFT), lines(320, *RIGHT), strict=True) for it in pair],
        " ".join(LEFT) + "\n\n" + " ".join(RIGHT),
    ),
    "table without borders": (
        lines(72, "Zone", "North", "South")
        + lines(220, "Stop", "Ayr", "Bray")
        + lines(400, "Fare", "3", "15"),
        "| Zone | Stop | Fare |\n| North | Ayr | 3 |\n| South | Bray | 15 |",
    ),
    "raised": ([(72, 700, "106 is not 10"), (140.7, 704, "6", 8)], "106 is not 10^6"),
    "hyphens": (
        lines(72, "A one-way fare is cheap, and a one-", "way pass needs no sig-", "nature."),
        "A one-way fare is cheap, and a one-way pass needs no signature.",
    ),
    "printed twice": (
        [(72, 700, "Keep 100 m off"), (72.4, 700, "Keep 100 m off")],
        "Keep 100 m off",
    ),
    # In Helvetica of 12 points, "Pay " is 24 wide, a digit 6.7 and a space 3.3.
    "struck by a stroke": (
        [(72, 700, "Pay 40 55 or 40"), "96 703.5 m 109.3 703.5 l S"],
        "Pay 55 or 40",
    ),
    "struck by a box": ([(72, 700, "Pay 40 55 40"), "129.4 703 13.3 0.7 re f"], "Pay 40 55"),
    "struck beside a power": (
        [(72, 700, "Pay 40 10"), (126, 704, "6", 8), "96 703 13.3 0.7 re f"],
        "Pay 10^6",
    ),
    "all struck": ([(72, 700, "Pay"), (72, 500, "4000"), "72 503 26.7 0.7 re f"], "Pay"),
    "struck in a table": (
        [
            *lines(72, "Zone", "North", "South"),
            *lines(220, "Was", "3", "3"),
            *lines(400, "Fare", "3", "15"),
            "220 675 6.7 0.7 re f",
        ],
        "| Zone | Was | Fare |\n| North | 3 | 3 |\n| South |  | 15 |",
    ),
    "underlined and overlined": (
        [(72, 700, "Pay 40"), "72 698 37 0.7 re f 96 709 13 0.7 re f"],
        "Pay 40",
    ),
    # It may be a chart's grid line. The marks are liteparse's.
    "on a longer line": ([(72, 700, "Pay 40"), "20 703.5 m 500 703.5 l S"], "~~Pay 40~~"),
    "signs": (
        lines(72, r"Give a_b * 2 in C:\\tmp\\*.txt ~~now~~"),
        r"Give a_b * 2 in C:\tmp\*.txt ~~now~~",
    ),
}


@pytest.mark.parametrize("case", PAGES)
def test_pdf(tmp_path, case):
    page, text = PAGES[case]
    assert text_of(tmp_path, "a.pdf", pdf(page)) == text


def test_rows_of_a_pdf_that_share_a_cell_stay_apart(tmp_path):
    columns = {72: ("Zone", "North"), 220: ("Stop", "Ayr", "Bray"), 400: ("Fare", "3", "15")}
    page = [item for x, texts in columns.items() for item in lines(x, *texts)]
    boxes = [(x - 4, 697 - 14 * row, 14) for x in columns for row in (0, 1, 2) if x > 72 or not row]
    widths = {68: 148, 216: 180, 396: 100}
    rules = " ".join(
        f"{x} {y} {widths[x]} {height} re S" for x, y, height in [*boxes, (68, 669, 28)]
    )
    content = pdf(page).replace(b"stream\nBT", f"stream\n{rules} BT".encode())
    assert text_of(tmp_path, "a.pdf", content).endswith(
        "| North | Ayr | 3 |\n| North | Bray | 15 |"
    )


def test_a_pdf_loses_its_running_lines_but_not_a_total_in_the_same_margin(tmp_path):
    pages = [
        [
            (72, 500, f"Boat {n}."),
            (72, 60, f"Due: {70 * n}"),
            (72, 20, f"Fleet list, page {n} of 3"),
        ]
        for n in (1, 2, 3)
    ]
    texts = text_of(tmp_path, "a.pdf", pdf(*pages)).split("\f")
    assert texts == [f"Boat {n}.\n\nDue: {70 * n}" for n in (1, 2, 3)]


def test_a_pdf_gives_the_values_of_its_form_and_the_hidden_text_of_its_scan(tmp_path):
    field = b"9 0 obj <</Subtype/Widget/FT/Tx/T(Skipper)/V(Noor)/Rect[200 690 400 710]>> endobj\n"
    content = pdf([(72, 700, "Name:")])
    for mark, added in (
        (b"/Pages 2", b"/AcroForm <</Fields [9 0 R]>> "),
        (b"/Parent", b"/Annots [9 0 R] "),
        (b"xref\n0", field),
        (b"/F 12", b"3 Tr "),  # invisible
    ):
        content = content.replace(mark, added + mark)
    [document], _ = read(tmp_path, "a.pdf", content)
    assert "Name:" in document.text
    assert "Noor" in document.text


@pytest.mark.parametrize("entries", [b"", b"/CropBox [50 400 500 750] "])
def test_a_pdf_loses_what_an_annotation_strikes_out(tmp_path, entries):
    quad = b"/Rect [96 697 110 711] /QuadPoints [96 711 110 711 96 697 110 697]"
    entries += b"/Annots [<< /Subtype /StrikeOut %s >>] " % quad
    content = pdf([(72, 700, "Pay 40 55")]).replace(b"/Parent", entries + b"/Parent")
    assert text_of(tmp_path, "a.pdf", content) == "Pay 55"


def test_a_pdf_loses_what_is_struck_on_a_turned_page(tmp_path):
    page = ["0 1 -1 0 612 0 cm", (72, 500, "Pay 40 55"), "96 503 13.3 0.7 re f"]
    content = pdf(page).replace(b"/Parent", b"/Rotate 90 /Parent")
    assert text_of(tmp_path, "a.pdf", content) == "Pay 55"


def test_struck_text_that_cannot_be_taken_out_of_a_pdf_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("statecache.corpus.formats.pdf_glyphs.is_inside", lambda *_: False)
    _, [problem] = read(tmp_path, "a.pdf", pdf([(72, 700, "Pay 40 55"), "96 703 13.3 0.7 re f"]))
    assert "struck-out text on page 1" in problem


def test_an_epub_follows_its_style_sheet(tmp_path):
    chapter = """<link rel="stylesheet" href="../a.css"/>
        <span class="old">40</span> 10<span class="up">6</span>"""
    sheet = ".old { text-decoration: line-through } .up { vertical-align: super }"
    assert text_of(tmp_path, "a.epub", epub(chapter, changes={"a.css": sheet})) == "10^6"
