import gzip
import json

from corpus.samples import (
    SCAN,
    deck,
    epub,
    letter,
    mailbox,
    open_document,
    pdf,
    saved,
    word,
    workbook,
)


def test_every_kind_is_found_at_its_place_and_unreadable_files_are_named(cli):
    files = {
        "a.PDF": pdf("Timetable.", "", "The ferry is red."),
        "b.docx": word("The ferry is green."),
        "c.html": "<nav>Ferry menu</nav><p>The ferry is blue.</p><script>ferry()</script>",
        "d.epub": epub("<p>The ferry is white.</p>"),
        "e.md": "---\ntitle: Boats\n---\n\nThe ferry is black.",
        "f.csv": "Fleet\r\n\r\nBoat;Colour\r\nFerry;grey\r\n".encode("utf-16"),
        "g.json": '[\n{"body": "The ferry is pink."}]',
        "h.jsonl.gz": gzip.compress(b'\n\n{"body": "The ferry is brown."}\n'),
        "cut.txt.gz": gzip.compress(b"The ferry is lost.")[:-9],
        "locked.pdf": pdf("The ferry is secret.", locked=True),
        "scan.pdf": pdf(SCAN),
    }
    result = cli.encode(files, "--text-field", "body", exit=3)
    reasons = {failure["path"]: failure["reason"] for failure in result["failed"]}
    causes = {"cut.txt.gz": "damaged", "locked.pdf": "locked", "scan.pdf": "scanned"}
    assert reasons.keys() == causes.keys()
    assert all(cause in reasons[path] for path, cause in causes.items())

    sources = {s["path"]: s for s in cli.json("search", "ferry", "-k", "20")["sources"]}
    assert {path: (source["line"], source["text"]) for path, source in sources.items()} == {
        "a.PDF": (None, "The ferry is red."),
        "b.docx": (None, "The ferry is green."),
        "c.html": (None, "The ferry is blue."),
        "d.epub": (None, "The ferry is white."),
        "e.md": (5, "The ferry is black."),
        "f.csv": (4, "boat: Ferry\ncolour: grey"),
        "g.json": (2, "The ferry is pink."),
        "h.jsonl.gz": (3, "The ferry is brown."),
    }
    assert sources["a.PDF"]["page"] == 3
    assert sources["e.md"]["metadata"] == {"title": "Boats"}


def test_mail_sheets_slides_and_cells_are_found_at_their_places(cli):
    sent = letter("Tickets", "See the list.")
    sent.add_attachment(word("The ferry is gold."), "application", "zip", filename="list.docx")
    cells = [{"cell_type": "markdown", "source": it} for it in ("# Boats", "The ferry is teal.")]
    files = {
        "a.mbox": mailbox(sent),
        "mail/cur/1772438400.M1P2.host:2,S": bytes(letter("Paint", "The ferry is red.")),
        "b.xlsx": saved(workbook(Fleet=[[], ["Boat", "Seats"], ["Ferry", 40]])),
        "c.pptx": saved(deck(("Plans", "None."), ("Colours", "The ferry is blue."))),
        "d.ipynb": json.dumps({"cells": cells}),
        "e.odt": open_document("text", "<text:p>The ferry is green.</text:p>"),
        "f.rtf": r"{\rtf1 The ferry is grey.}",
        "g.xml": "\n<boat>The ferry is pink.</boat>",
    }
    cli.encode(files)
    sources = cli.json("search", "ferry", "-k", "20", "--retriever", "bm25")["sources"]
    assert {it["path"]: (it["heading"], it["line"], it["page"]) for it in sources} == {
        "a.mbox": ("Tickets > list.docx", 1, None),
        "mail/cur/1772438400.M1P2.host:2,S": ("Paint", None, None),
        "b.xlsx": ("Fleet", 3, None),
        "c.pptx": ("Colours", None, 2),
        "d.ipynb": ("Boats", 2, None),
        "e.odt": (None, None, None),
        "f.rtf": (None, None, None),
        "g.xml": (None, 2, None),
    }
