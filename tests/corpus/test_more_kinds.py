"""Slides, notebooks and XML."""

import json

import pytest
from corpus.samples import deck, read, saved, text_of
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE


def test_slides_are_pages_with_their_tables_charts_and_notes(tmp_path):
    source = deck(("Tank", "It holds 10"), ("Draft", "Unseen"), ("Fares", ""))
    first, hidden, last = source.slides
    power = first.placeholders[1].text_frame.paragraphs[0].add_run()
    power.text = "6"
    power.font._element.set("baseline", "30000")
    first.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    first.notes_slide.notes_text_frame.text = "Speak up."
    hidden.element.set("show", "0")
    table = last.shapes.add_table(2, 2, 0, 0, 9, 9).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(0, 1).text, table.cell(1, 1).text = "North", "3", "5"
    data = CategoryChartData()
    data.categories = ["May"]
    data.add_series("Trips", [40])
    last.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, data)
    assert text_of(tmp_path, "a.pptx", saved(source)).split("\f") == [
        "# Tank\n\nIt holds 10^6\n\nGrouped\n\nNotes: Speak up.",
        "",
        "# Fares\n\n| North | 3 |\n| North | 5 |\n\n|  | Trips |\n| May | 40 |",
    ]


def test_a_notebook_gives_its_cells_and_what_they_printed_but_no_pictures(tmp_path):
    outputs = [
        {"output_type": "stream", "text": ["\x1b[32m4.2\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": "<Figure>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'neap'", "traceback": []},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Tides\n", "![map](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": [], "outputs": []},
        {"cell_type": "code", "source": "# the mean\nmean()", "outputs": outputs},
    ]
    documents, _ = read(tmp_path, "a.ipynb", json.dumps({"cells": cells}))
    assert [(it.row, it.title, it.text) for it in documents] == [
        (1, None, "# Tides\n![map]()"),
        (3, "Tides", "```\n# the mean\nmean()\n```\n\n```\n4.2\n```\n\nKeyError: 'neap'"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-7"])
def test_xml_keeps_its_names_and_its_lines(tmp_path, encoding):
    content = f"""<?xml version="1.0" encoding="{encoding}"?>
        <fleet xmlns="urn:x"><!-- draft -->
          <boat id="7"><length>4</length><crew>2</crew></boat>
          <note>Holds <b>10</b><sup>6</sup> μl &amp;
            <![CDATA[<more>]]></note>
        </fleet>"""
    assert text_of(tmp_path, "a.xml", content.encode(encoding)).splitlines() == [
        "",
        "fleet:",
        "boat (id: 7): length: 4; crew: 2",
        "note: Holds 10^6 μl &",
        "<more>",
    ]


def test_xml_tags_part_words_unless_they_only_style_them(tmp_path):
    content = "<p>Ebb<br/>t<b>i</b>de (<code>low</code>).<item>Oar</item><item>Sail</item></p>"
    assert text_of(tmp_path, "a.xml", content) == "p: Ebb tide (low). Oar Sail"


def test_xml_reads_no_other_file_and_is_refused_if_its_entities_swell(tmp_path):
    (other := tmp_path / "other.txt").write_text("Private")
    content = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{other.as_uri()}">]><a>Ebb&x;</a>'
    assert text_of(tmp_path, "a.xml", content) == "a: Ebb"
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    content = f'<!DOCTYPE a [<!ENTITY e0 "{"ebb " * 999}">{entities}]><a>&e9;</a>'
    assert "limit" in read(tmp_path, "a.xml", content)[1][0]
