import gzip

from corpus.samples import SCAN, epub, pdf, word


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
