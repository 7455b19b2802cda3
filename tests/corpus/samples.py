"""Small documents of each kind, and what is read from them."""

import io
import zipfile
from email.message import EmailMessage

import docx
import openpyxl
import pptx

from statecache.corpus.contents import Document, Problem
from statecache.corpus.readers import kind_of, read_file

SCAN = object()  # a page that is one picture
XHTML = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body>{}</body></html>'


def read(folder, name, content, **options):
    """The documents, and the reasons of the problems."""
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    items = list(read_file(path, kind_of(name), **options))
    return (
        [item for item in items if isinstance(item, Document)],
        [item.reason for item in items if isinstance(item, Problem)],
    )


def pdf(*pages, locked=False):
    """A page is its lines, or a list of (x, y, text) with a size if that is not 12.

    A string in such a list is drawn as it is.
    """

    def drawing(page):
        if isinstance(page, list):
            shown = "BT /F {3} Tf {0} {1} Td ({2}) Tj ET"
            return " ".join(it if isinstance(it, str) else shown.format(*it, 12) for it in page)
        if page is SCAN:
            return "612 0 0 792 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI"
        lines = " ".join(f"({line}) '" for line in page.splitlines())
        return f"BT /F 12 Tf 14 TL 72 720 Td {lines} ET"

    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 612 792] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for content in map(drawing, pages):
        resources = "/Resources << /Font << /F 3 0 R >> >>"
        objects += [
            f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, item in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{item}\nendobj\n"
    key = "ab" * 32
    lock = f"/ID [<ab> <ab>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}> >>"
    trailer = f"<< /Size {len(objects) + 1} /Root 1 0 R {lock * locked} >>"
    ending = f"xref\n0 {len(objects) + 1}\n{table}trailer\n{trailer}\nstartxref\n{len(body)}\n%%EOF"
    return (body + ending).encode()


def saved(document):
    document.save(stream := io.BytesIO())
    return stream.getvalue()


def word(text):
    document = docx.Document()
    document.add_paragraph(text)
    return saved(document)


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return stream.getvalue()


def open_document(kind, body, styles=""):
    prefixes = {name: name for name in ("office", "text", "table", "style")}
    prefixes["fo"] = "xsl-fo-compatible"
    spaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for prefix, name in prefixes.items()
    )
    content = f"""<office:document-content {spaces}>
        <office:automatic-styles>{styles}</office:automatic-styles>
        <office:body><office:{kind}>{body}</office:{kind}></office:body>
        </office:document-content>"""
    return zipped(
        {"mimetype": f"application/vnd.oasis.opendocument.{kind}", "content.xml": content}
    )


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def deck(*slides):
    """Each slide is its title and its text."""
    slideshow = pptx.Presentation()
    for title, text in slides:
        slide = slideshow.slides.add_slide(slideshow.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, text
    return slideshow


def letter(subject, text, **options):
    message = EmailMessage()
    message["Subject"], message["From"] = subject, "Zoë <zoe@example.org>"
    message["Date"] = "Mon, 02 Mar 2026 09:00:00 +0100"
    message.set_content(text, **options)
    return message


def mailbox(*messages):
    return b"".join(b"From - Mon Mar  2 09:00:00 2026\n" + bytes(it) + b"\n" for it in messages)


def edited(archive, edit):
    """`edit` takes the members, as text by name, and gives them back."""
    with zipfile.ZipFile(io.BytesIO(archive)) as source:
        members = {name: source.read(name).decode("latin-1") for name in source.namelist()}
    return zipped({name: text.encode("latin-1") for name, text in edit(members).items()})


def text_of(folder, name, content, **options):
    documents, problems = read(folder, name, content, **options)
    assert not problems
    return "\n\n".join(document.text for document in documents)


def epub(*chapters, changes=None):
    """Its spine is in the order of `chapters`; its manifest, names and archive in the reverse."""
    numbers = range(len(chapters))
    manifest = "".join(f'<item id="c{n}" href="part%20{n}.xhtml"/>' for n in numbers)
    spine = "".join(f'<itemref idref="c{n}"/>' for n in reversed(numbers))
    package = f"""<package xmlns="http://www.idpf.org/2007/opf" xmlns:dc="urn:dc">
        <metadata><dc:title>Tides</dc:title><dc:creator>A. Gull</dc:creator></metadata>
        <manifest><item id="toc" href="toc.xhtml" properties="nav"/>{manifest}</manifest>
        <spine><itemref idref="toc"/>{spine}</spine></package>"""
    members = {
        "META-INF/container.xml": '<container><rootfile full-path="book/a.opf"/></container>',
        "book/a.opf": package,
        "book/toc.xhtml": XHTML.format("Contents"),
    }
    members |= {f"book/part {n}.xhtml": XHTML.format(chapters[-1 - n]) for n in numbers}
    return zipped(members | (changes or {}))
