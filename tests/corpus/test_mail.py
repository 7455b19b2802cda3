import email.policy

import pytest
from corpus.samples import SCAN, letter, mailbox, pdf, read, text_of, word

from statecache.corpus.readers import kind_of

HEAD = "Subject: Café\nFrom: Zoë <zoe@example.org>\nDate: 2026-03-02 09:00:00+01:00"
BODY = "It costs 4 € \u2013 pay aboard."


def alternatives():
    message = letter("Café", "Open this in a browser.")
    message.add_alternative(f"<style>p {{}}</style><p>{BODY}</p>", subtype="html")
    return bytes(message)


SAVINGS = {
    "base64": bytes(letter("Café", BODY, cte="base64")),
    "crlf": letter("Café", BODY, cte="quoted-printable").as_bytes(policy=email.policy.SMTP),
    "raw headers": letter("Café", BODY).as_bytes(policy=email.policy.SMTPUTF8),
    "marked": b"\xef\xbb\xbf" + bytes(letter("Café", BODY)),
    "padded header": bytes(letter("Café", BODY, cte="base64")).replace(b"base64", b"base64 "),
    "html": alternatives(),
    "flowed": bytes(letter("Café", BODY.replace("pay ", "pay \n"), params={"format": "flowed"})),
    **{
        f"cp1252 as {label}": bytes(letter("Café", BODY, charset="cp1252")).replace(
            b'"cp1252"', label.encode()
        )
        for label in ("iso-8859-1", "us-ascii", "utf-8", "unknown-8bit")
    },
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_message_reads_the_same_however_it_was_sent(tmp_path, saving):
    assert text_of(tmp_path, "a.eml", SAVINGS[saving]) == f"{HEAD}\n\n{BODY}"


def test_attachments_are_documents_and_one_that_cannot_be_read_is_named(tmp_path):
    message = letter("Fares", "See these.")
    files = {"né.docx": word("Ebb"), "b.csv": b"a,b\n1,2", "c.pdf": pdf(SCAN), "d.png": b"\x89"}
    for name, data in files.items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    message.add_attachment(letter("Tides", "Flood"))
    (body, *attached), [problem] = read(tmp_path, "a.eml", bytes(message))
    assert "Attachments: né.docx, b.csv, c.pdf, d.png, forwarded.eml" in body.text
    assert [(it.title, it.text.split("\n\n")[-1]) for it in attached] == [
        ("Fares > né.docx", "Ebb"),
        ("Fares > b.csv", "a: 1\nb: 2"),
        ("Fares > forwarded.eml > Tides", "Flood"),
    ]
    assert problem.startswith("its attachment c.pdf: it is scanned")


def test_attachments_and_bare_headers_are_read_in_the_declared_charset(tmp_path):
    message = letter("SUBJECT", "Паром", charset="iso-8859-5")
    message.add_attachment("Отлив в девять", charset="iso-8859-5", filename="a.txt")
    content = bytes(message).replace(b"SUBJECT", "Привет".encode("iso-8859-5"))
    (body, attached), _ = read(tmp_path, "a.eml", content)
    assert (body.title, attached.text) == ("Привет", "Отлив в девять\n")


def test_a_line_that_begins_with_from_and_has_a_time_ends_no_message(tmp_path):
    text = "Hello.\n\nFrom Monday we sail at 9:30.\nBring: oars\n\nFrom 3 May 2026, 10:00\nwe row."
    assert text_of(tmp_path, "a.mbox", mailbox(letter("One", text))).endswith(text)


def test_messages_within_messages_end_at_a_limit(tmp_path):
    content = "Content-Type: message/rfc822\n\n" * 12 + "Subject: Deep\n\nEbb"
    assert "limit of 10 deep" in read(tmp_path, "a.eml", content)[1][0]


@pytest.mark.parametrize("name", ["a.mbox", "Inbox"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_mailbox_gives_a_document_for_each_message(tmp_path, name, line_end):
    first = letter("One", "Hello.\n\nFrom here we sail.\n>From there we row.")
    content = mailbox(first, letter("Two", "Bye.")).replace(b"\n", line_end)
    (one, two), problems = read(tmp_path, name, content)
    assert one.text.endswith("From here we sail.\nFrom there we row.")
    assert (two.title, two.fields["message"], problems) == ("Two", 2, [])
    assert content.splitlines()[two.row - 1].startswith(b"From - ")


def test_maildir_is_known_by_its_names():
    for name in ("cur/1772438400.M1P2.host:2,S", "a/new/1772438400.7.mail.example.org"):
        assert kind_of(name) == kind_of("a.eml")
    assert kind_of("new/1772438400.pdf") == kind_of("a.pdf")
    assert kind_of("tmp/1772438400.7.host") is None
