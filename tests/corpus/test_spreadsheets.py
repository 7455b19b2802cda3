from datetime import date, datetime, time, timedelta

import pytest
import xlwt
from corpus.samples import edited, open_document, read, saved, text_of, workbook
from openpyxl.styles import Font

SHOWN = [
    (14.0, "General", "14"),
    (0.1 + 0.2, "General", "0.3"),
    (4006381333931, "General", "4006381333931"),
    (0.155, "0.0%", "15.5%"),
    (2.5, "0", "3"),
    (501, "00000", "00501"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(5.00)"),
    (0, '_("$"* 0.00_);_("$"* \\(0.00\\);_("$"* "-"??_)', "$-"),
    (-5, "0;[Red]0", "-5"),
    (1250000, '0.0,," M"', "1.3 M"),
    (1.25, "# ?/?", "1 1/4"),
    (12345, "0.00E+00", "1.23E+04"),
    (5551234, "000-0000", "555-1234"),
    (True, "General", "TRUE"),
    (date(2026, 3, 2), "mm-dd-yy", "2026-03-02"),
    (date(2026, 3, 2), "[$-809]dddd, d mmm yyyy;@", "Monday, 2 Mar 2026"),
    (datetime(2026, 3, 2, 9, 5), "dd.mm.yy hh:mm", "02.03.26 09:05"),
    (time(21, 5), "h:mm AM/PM", "9:05 PM"),
    (timedelta(hours=36, minutes=2), "[h]:mm", "36:02"),
]


def test_xlsx_cells_are_read_as_they_are_shown(tmp_path):
    book = workbook(Values=[["V"], *([value] for value, *_ in SHOWN)])
    for row, (_, code, _) in enumerate(SHOWN, 2):
        book.active.cell(row, 1).number_format = code
    texts = text_of(tmp_path, "a.xlsx", saved(book)).split("\n\n")
    assert texts == [f"v: {text}" for *_, text in SHOWN]


def xlsx():
    rows = [[], [None, "Fares in May"], [None, "Zone", "Share", "From"]]
    rows += [[None, "North", 0.25, date(2026, 3, 2)], [None, None, 0.5]]
    book = workbook(Fares=rows, Old=[["Unseen"]])
    book["Old"].sheet_state = "hidden"
    for cells in ("B2:D2", "B4:B5"):
        book["Fares"].merge_cells(cells)
    book["Fares"]["C4"].number_format = book["Fares"]["C5"].number_format = "0%"
    return saved(book)


def xls():
    book = xlwt.Workbook()
    sheet, old = book.add_sheet("Fares"), book.add_sheet("Old")
    old.write(0, 0, "Unseen")
    old.visibility = 1
    sheet.write_merge(1, 1, 1, 3, "Fares in May")
    for column, name in enumerate(("Zone", "Share", "From"), 1):
        sheet.write(2, column, name)
    sheet.write_merge(3, 4, 1, 1, "North")
    for row, share in ((3, 0.25), (4, 0.5)):
        sheet.write(row, 2, share, xlwt.easyxf(num_format_str="0%"))
    sheet.write(3, 3, date(2026, 3, 2), xlwt.easyxf(num_format_str="M/D/YY"))
    return saved(book)


def ods():
    def cell(text, attribute=""):
        return f"<table:table-cell {attribute}><text:p>{text}</text:p></table:table-cell>"

    def row(*cells, times=1):
        rest = '<table:table-cell table:number-columns-repeated="16000"/>'
        start = f'<table:table-row table:number-rows-repeated="{times}"><table:table-cell/>'
        return f"{start}{''.join(cells)}{rest}</table:table-row>"

    rows = [
        row(),
        row(cell("Fares<text:s/>in May")),
        row(*map(cell, ("Zone", "Share", "From"))),
        row(cell("North", 'table:number-rows-spanned="2"'), cell("25%"), cell("2026-03-02")),
        row("<table:covered-table-cell/>", cell("50%")),
        row(times=1_048_000),
    ]
    body = f"""<table:table table:name="Old" table:style-name="h">
        {row(cell("Unseen"))}</table:table>
        <table:table table:name="Fares">{"".join(rows)}</table:table>"""
    hidden = '<style:table-properties table:display="false"/>'
    return open_document("spreadsheet", body, f'<style:style style:name="h">{hidden}</style:style>')


@pytest.mark.parametrize("make", [xlsx, xls, ods])
@pytest.mark.parametrize("is_misnamed", [False, True])
def test_every_format_gives_the_same_rows(tmp_path, make, is_misnamed):
    documents, problems = read(tmp_path, "a.xls" if is_misnamed else f"a.{make.__name__}", make())
    assert [(it.row, it.text) for it in documents] == [
        (4, "zone: North\nshare: 25%\nfrom: 2026-03-02"),
        (5, "zone: North\nshare: 50%"),
    ]
    fields = {"title": "Fares > Fares in May", "sheet": "Fares"}
    assert (documents[0].fields, problems) == (fields, [])


@pytest.mark.parametrize(
    ("content", "text"),
    [("<table><tr><td>Tern<td>4", "| Tern | 4 |"), ("Boat\tFare\nTern\t4", "boat: Tern\nfare: 4")],
)
def test_an_export_that_is_only_named_xls_is_read_as_what_it_is(tmp_path, content, text):
    assert text_of(tmp_path, "a.xls", content) == text


def test_a_formula_without_a_result_is_named(tmp_path):
    content = saved(workbook(Sums=[["A", "B"], [2, "=A2*2"]]))
    [document], [problem] = read(tmp_path, "a.xlsx", content)
    assert document.text == "a: 2"
    assert "formulas such as B2 have no saved result" in problem


def test_a_locked_workbook_is_named(tmp_path):
    content = b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le")
    assert "locked with a password" in read(tmp_path, "a.xlsx", content)[1][0]


def test_a_second_table_on_a_sheet_has_its_own_header_and_title(tmp_path):
    rows = [["Boat", "Fare"], ["Tern", 4], ["Skua", 3], [], ["Ports"]]
    rows += [["Port", "Depth", "Berths", "Cranes"], ["Ayr", 9, 2, 1]]
    documents, _ = read(tmp_path, "a.xlsx", saved(workbook(May=rows)))
    assert [(it.row, it.title, it.text) for it in documents] == [
        (2, "May", "boat: Tern\nfare: 4"),
        (3, "May", "boat: Skua\nfare: 3"),
        (7, "May > Ports", "port: Ayr\ndepth: 9\nberths: 2\ncranes: 1"),
    ]


# Two tables of words alone, so that only bold type tells the second header.
STYLED = [
    ["Name", "Role"],
    ["Ann", "Cook"],
    [],
    ["Tank", "Holds"],
    ["Aft", "RICH"],
    ["Fore", "Oil"],
]


def styled_xlsx():
    book = workbook(Sheet=STYLED)
    book.active["A4"].font = book.active["B4"].font = Font(b=True)
    book.active["B6"].font = Font(strike=True)
    runs = (
        "<r><rPr><strike/></rPr><t>4</t></r><r><t>10</t></r>"
        '<r><rPr><vertAlign val="superscript"/></rPr><t>6</t></r>'
    )
    return edited(
        saved(book), lambda parts: {k: v.replace("<t>RICH</t>", runs) for k, v in parts.items()}
    )


def styled_xls():
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet")
    fonts = {"Tank": "bold on", "Holds": "bold on", "Oil": "struck_out on"}
    runs = [
        ("4", xlwt.easyfont("struck_out on")),
        "10",
        ("6", xlwt.easyfont("escapement superscript")),
    ]
    for row, cells in enumerate(STYLED):
        for column, text in enumerate(cells):
            if text == "RICH":
                sheet.write_rich_text(row, column, runs)
            else:
                sheet.write(row, column, text, xlwt.easyxf(f"font: {fonts.get(text, 'bold off')}"))
    return saved(book)


def styled_ods():
    struck = 'style:text-line-through-type="single"'
    bold = 'fo:font-weight="bold"'
    fonts = {"Tank": bold, "Holds": bold, "Oil": struck, "up": 'style:text-position="33% 58%"'}
    style = '<style:style style:name="{}"><style:text-properties {}/></style:style>'.format
    cell = '<table:table-cell table:style-name="{0}"><text:p>{0}</text:p></table:table-cell>'.format
    span = '<text:span text:style-name="{}">{}</text:span>'.format
    rows = "".join(f"<table:table-row>{''.join(map(cell, it))}</table:table-row>" for it in STYLED)
    rows = rows.replace(">RICH<", f">{span('Oil', 4)}10{span('up', 6)}<")
    styles = "".join(style(*it) for it in fonts.items())
    return open_document("spreadsheet", f"<table:table>{rows}</table:table>", styles)


@pytest.mark.parametrize("make", [styled_xlsx, styled_xls, styled_ods])
def test_fonts_tell_headers_powers_and_what_is_struck(tmp_path, make):
    assert text_of(tmp_path, f"a.{make.__name__[7:]}", make()).split("\n\n") == [
        "name: Ann\nrole: Cook",
        "tank: Aft\nholds: 10^6",
        "tank: Fore",
    ]
