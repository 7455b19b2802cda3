import json

import pytest
from corpus.samples import read

TABLE = 'Boat,Fare,Note\nTern,"4,50",Café on board\nSkua,3,"Slow; says ""sorry""\nand sinks"\n'
TABLE_TEXTS = [
    "boat: Tern\nfare: 4,50\nnote: Café on board",
    'boat: Skua\nfare: 3\nnote: Slow; says "sorry"\nand sinks',
]


def separated(by):
    return TABLE.replace(",", by).replace(f'"4{by}50"', "4,50")


def texts(tmp_path, name, content, **options):
    documents, problems = read(tmp_path, name, content, **options)
    assert not problems
    return [document.text for document in documents]


TABLE_VARIANTS = {
    "clean": TABLE,
    "title with a comma": "Fleet report, May 2026\n" + TABLE,
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "pipes": separated("|"),
    "declared separator": "sep=;\n" + separated(";"),
    "padded": separated(" ; "),
    "trailing separators": separated(";").replace("e\n", "e;;\n").replace("d\n", "d;;\n"),
    "upper case": TABLE.replace("Boat,Fare", "BOAT, fare "),
    "empty rows": "\n,,\n" + TABLE.replace("Note\n", "Note\n\n,,\n") + " \n,,\n",
    "title": "Boats of the sound\n\n" + TABLE,
    "padded titles": "Boats,,\n,May 2024,\n,,\n" + TABLE,
    "title with commas": "Boats, fares, notes\n" + separated(";"),
    "repeated header": TABLE + "Boat,Fare,Note\n",
    **{name: TABLE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_a_table_gives_the_same_text_however_it_was_saved(tmp_path, variant):
    assert texts(tmp_path, "a.csv", TABLE_VARIANTS[variant]) == TABLE_TEXTS


def test_a_row_knows_its_first_line_and_the_title(tmp_path):
    documents, _ = read(tmp_path, "a.csv", f"Boats\n\n{TABLE}\nAuk,1,\n")
    assert [document.row for document in documents] == [4, 5, 8]
    assert json.loads(documents[0].metadata) == {"title": "Boats"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Note\nLate, again\nEarly\n", ["note: Late, again", "note: Early"]),
        (",Boat\n0,Tern\n1,\n", ["column 1: 0\nboat: Tern", "column 1: 1"]),
        ("a,b,c\n1\n2,3\n", ["a: 1", "a: 2\nb: 3"]),
        ('a\tb, c\n5" nail\tx, y\n', ['a: 5" nail\nb, c: x, y']),
        ("Boats\na,b\n1,2\n", ["a: 1\nb: 2"]),
        ("Boat,,Fare,\na,b,c,d\n1,,,4\n", ["boat a: 1\nfare d: 4"]),
        (
            "Boat,,Fare\na,b,c\nx,y,4\nx,z,\n",
            ["boat a: x\nboat b: y\nfare c: 4", "boat a: x\nboat b: z"],
        ),
        ("a,b\n", []),
        (
            "Zone,Fare,\n,Adult,Child\nN,4,2\nS,,1\n",
            ["zone: N\nfare adult: 4\nfare child: 2", "zone: S\nfare child: 1"],
        ),
        (
            ",,crew\nA,B,4\nA,C,9\n",
            [f"column 1: A\ncolumn 2: {it}" for it in ("B\ncrew: 4", "C\ncrew: 9")],
        ),
        ("Tern,4\nSkua,3\n", ["column 1: Tern\ncolumn 2: 4", "column 1: Skua\ncolumn 2: 3"]),
        ("Boat,2024,2025\nTern,4,5\n", ["boat: Tern\n2024: 4\n2025: 5"]),
        (
            "Note\nWet, cold\nDry, warm\nFog, calm\n",
            ["note: Wet, cold", "note: Dry, warm", "note: Fog, calm"],
        ),
        ("Boat,Mass\n,kg\nTern,900\n", ["boat: Tern\nmass kg: 900"]),
        ("Boat,Fare\nAuk,free\nTern,4\n", ["boat: Auk\nfare: free", "boat: Tern\nfare: 4"]),
        ("Fare\n1,50\n2,75\n3,00\n", ["fare: 1,50", "fare: 2,75", "fare: 3,00"]),
    ],
    ids=[
        "one column",
        "unnamed column",
        "short rows",
        "tsv",
        "title",
        "groups",
        "one group",
        "header alone",
        "header of two rows",
        "few names",
        "no header",
        "years",
        "prose",
        "units",
        "a word for a number",
        "decimal commas",
    ],
)
def test_tables_of_other_shapes(tmp_path, content, expected):
    assert texts(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    ("content", "kept", "cause"),
    [
        ("a;b,c\n1;2,3\n", 0, "sep=;"),
        ("a,b\n1,2\n3,4,5\n6,7\n", 2, "line 3: the row has 3 cells"),
        ('a,b\n1,2\n3,"4\n5,6\n', 1, "lines 3 to 4: a quote is left open"),
        ('a\tb\n"x\t1\ny 2"\t3\nz\t4\n', 1, "lines 2 to 3: quotes join"),
    ],
    ids=["two separators", "long row", "open quote", "inches"],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, kept, cause):
    documents, [problem] = read(tmp_path, "a.csv", content)
    assert len(documents) == kept
    assert cause in problem


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.csv", "ID,n\n7,Old\n", "ID,n\n8,Other\n7,New\n"),
        ("a.json", '[{"ID": 7, "text": "Old"}]', '[{"text": "Other"}, {"ID": 7, "text": "New"}]'),
    ],
)
def test_a_row_is_known_by_its_id(tmp_path, name, before, after):
    [old], [other, new] = (read(tmp_path, name, content)[0] for content in (before, after))
    assert old.key == new.key != other.key


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", '{"body": "Ebb", "n": 1}\n\n{"body": "Flood"}', [1, 3]),
        ("a.jsonl", '{"Body": "Ebb", "n": 1}\r\n{" BODY ": "Flood"}\r\n', [1, 2]),
        ("a.json", '{"body": "Ebb", "n": 1}\n{"body": "Flood"}\n', [1, 2]),
        ("a.json", '\n[\n {"body": "Ebb",\n  "n": 1},\n {"body": "Flood"}\n]', [3, 5]),
        ("a.json", '{"b":\n[{"body": "Ebb", "n": 1}, {"body": "Flood"}]}', [2, 2]),
        ("a.json", '[{"body": "Ebb", "n": 1}, {"body": "Flood"}]'.encode("utf-16"), [1, 1]),
    ],
    ids=["lines", "other case", "lines named json", "list", "list in an object", "utf-16"],
)
def test_json_rows_take_their_text_from_the_chosen_field(tmp_path, name, content, lines):
    documents, problems = read(tmp_path, name, content, text_field="body")
    found = [(document.text, document.metadata) for document in documents]
    assert (found, problems) == ([("Ebb", '{"n": 1}'), ("Flood", None)], [])
    assert [document.row for document in documents] == lines


def test_a_long_row_is_headed_by_its_own_title(tmp_path):
    documents, _ = read(tmp_path, "a.csv", f"Title,Story\nEbb,Short.\nFlood,{'Long. ' * 100}\n")
    assert [document.title for document in documents] == [None, "Flood"]


def test_what_stands_beside_rows_is_kept(tmp_path):
    content = '{"about": "Tides of the sound", "links": [{"text": "Ebb"}]}'
    assert texts(tmp_path, "a.json", content) == ['{"about": "Tides of the sound"}', "Ebb"]
    notes = "".join(f"Note {n} on how the fares were gathered.\n" for n in range(5))
    assert texts(tmp_path, "a.csv", notes + TABLE + "Auk,1,\n" * 6)[0] == notes.strip()


def test_one_object_is_a_row_if_it_has_the_field_and_else_plain_text(tmp_path):
    assert texts(tmp_path, "a.json", '{"text": "Ebb"}') == ["Ebb"]
    assert texts(tmp_path, "package.json", '{"name": "tides"}') == ['{"name": "tides"}']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"n": 1, "body": "Ebb"}', "choose among body with --text-field"),
        ("a.json", '[{"n": 1, "body": "Ebb"}]', "choose among body with --text-field"),
        ("a.json", '[\n{"text": "Ebb"},\n', "line 3"),
        ("a.json", "[" * 5000, "not valid JSON"),
        ("a.json", r'[{"text": "\ud800"}]', "not valid Unicode"),
    ],
    ids=["field in lines", "field in a list", "cut short", "too deep", "lone surrogate"],
)
def test_json_that_cannot_be_read_names_the_cause(tmp_path, name, content, cause):
    documents, [problem] = read(tmp_path, name, content)
    assert not documents
    assert cause in problem


FARES = "Boat,Fare\nTern,4\nSkua,3\n"


@pytest.mark.parametrize(
    ("content", "last"),
    [
        (FARES + "\nPort,Depth\nAyr,9\n", "port: Ayr\ndepth: 9"),
        (FARES + ",\nName,Role\nAnn,Cook\n", "name: Ann\nrole: Cook"),
        ("Name,Role\nAnn,Cook\n\nPort,Opened\nAyr,2026-03-02\n", "port: Ayr\nopened: 2026-03-02"),
        ("Name,Role\nAnn,Cook\n\nName,Port\nBo,Ayr\n", "name: Bo\nport: Ayr"),
        ("Name,Role\nAnn,Cook\n\nA,B,C\nx,y,z\n", "a: x\nb: y\nc: z"),
        ("A,B,C\nx,y,z\n\nName,Role\nAnn,Cook\nBo,Mate\n", "name: Bo\nrole: Mate"),
        ("A,B,C\nx,1,2\n\nPort,2024,2025\nAyr,3,4\n", "port: Ayr\n2024: 3\n2025: 4"),
        (FARES + "Auk,1\n" * 200 + "\nPort,Depth\nAyr,9\n", "port: Ayr\ndepth: 9"),
        # These are groups of one table.
        (FARES + "\nAuk,1\nGull,2\n", "boat: Gull\nfare: 2"),
        (FARES + "\nSouth,\nAuk,n/a\nGull,2\n", "boat: Gull\nfare: 2"),
        (FARES + "\nAuk,free\nGull,free\n", "boat: Gull\nfare: free"),
        (FARES + "\nAuk,1999\nGull,2\n", "boat: Gull\nfare: 2"),
        ("Name,Role\nAnn,Cook\n\nBo,Mate\nCy,Pilot\n", "name: Cy\nrole: Pilot"),
        (FARES + "\nAuk,varies\nGull,2\n", "boat: Gull\nfare: 2"),
        (FARES + "\nAuk,Closed\nGull,2\n", "boat: Gull\nfare: 2"),
        ("Day,A,B\nMon,9,17\nTue,9,17\n\nSat,Shut,Shut\nSun,8,14\n", "day: Sun\na: 8\nb: 14"),
    ],
    ids=range(16),
)
def test_after_a_blank_row_another_table_has_its_own_header(tmp_path, content, last):
    assert texts(tmp_path, "a.csv", content)[-1] == last


def test_each_table_has_its_own_title(tmp_path):
    documents, _ = read(tmp_path, "a.csv", f"May\n{FARES}\nJune\n\n{FARES}\nPort,Depth\nAyr,9\n")
    assert [it.title for it in documents] == ["May", "May", "June", "June", None]
