"""Whole messages as mail programs export them: their markers, their flags and their character sets."""

import gzip
import lzma

import pytest

HEADERS = "From: ann@example.com\nSubject: {subject}\nContent-Type: text/plain; charset=utf-8\n\n"
CASES = {
    "I will fetch them at noon.": "---- On Mon, 04 Mar 2024 09:12:40 +0100 Piet Moor <piet@example.net> wrote ----\n\n"
    "My spare key is under the blue pot.",
    "Paid this morning.": "On Mon, 4 Mar 2024 18:03:11 -0500 Una Roe <una@example.net> wrote\n\n"
    "My account is overdrawn again.",
    "Do wiadomości.": "Od: Adam Lis <adam@example.net>\nData: poniedziałek, 4 marca 2024 o 08:15\n"
    "Do: Ewa <ewa@example.org>\nTemat: wyniki\n\nMoje wyniki badań są złe.",
    "Prima, tot dan.": "Op 4 maart 2024 08:15 schreef Joris van der Veld <\njoris@example.net>:\n\n"
    "> Mijn fiets is klaar.",
}


def outcomes(results):
    return [getattr(result, "reason", None) or result.text for result in results]


@pytest.mark.parametrize("own_line", CASES, ids=["zoho", "no colon", "polish outlook", "wrapped"])
def test_only_the_senders_own_line_is_kept(read, save, own_line):
    message = HEADERS.format(subject="Re: plans") + f"{own_line}\n\n{CASES[own_line]}\n"
    assert outcomes(read("email", save("1.eml", message))) == [own_line]


@pytest.mark.parametrize(
    ("subject", "outcome"),
    [
        ("PD: wyniki", "only_quoted"),
        ("=?utf-8?b?RndkOiBjYWbDqQ==?=", "only_quoted"),
        ("[staff] FW: a joke", "only_quoted"),
        ("转发：结果", "only_quoted"),
        ("İLT: sonuçlar", "only_quoted"),
        ("Re: Fwd: a joke", "Words"),
        ("=?utf-7?q?+2AA-?=", "Words"),
    ],
    ids=range(7),
)
def test_an_unmarked_forward_is_known_by_its_subject_however_that_is_written(read, save, subject, outcome):
    assert outcomes(read("email", save("1.eml", HEADERS.format(subject=subject) + "Words\n\n-----\n"))) == [outcome]


def mbox(*headers):
    return "".join(f"From - Mon Mar 04 09:12:40 2024\n{lines}\nFrom: ann@example.com\n\nHi\n\n" for lines in headers)


def test_mail_that_is_marked_deleted_or_spam_is_counted_and_left_out(read, save):
    expected = {
        "X-Mozilla-Status: 0001\nX-Mozilla-Status2: 10000000\nX-Mozilla-Keys: nonjunk": "Hi",
        "X-Mozilla-Status: 0009": "deleted",
        "X-Mozilla-Status: 0001\nX-Mozilla-Status2: 00200000": "deleted",
        "X-Mozilla-Status: 0001\nX-Mozilla-Keys: $label1 Junk    ": "spam",
        "X-Mozilla-Status: -8?": "Hi",
        'X-Gmail-Labels: Inbox,Spam reports,Projects/Trash, "Eggs,Spam,Ham"': "Hi",
        "X-Gmail-Labels: Opened,\n Trash": "deleted",
        "X-Gmail-Labels: Spam,Unread": "spam",
        "X-Gmail-Labels: =?UTF-8?Q?Otev=C5=99en=C3=A9,Ko=C5=A1?=": "deleted",
        "X-Gmail-Labels: Спам": "spam",
    }
    assert outcomes(read("email", save("All.mbox", mbox(*expected)))) == list(expected.values())


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("Trash", "deleted"), ("Trash.sbd/Old", "deleted"), ("Junk", "spam"), ("Trash/Inbox", "Hi")],
)
def test_thunderbirds_trash_and_junk_folders_are_left_out(read, save, name, outcome):
    file = save(name, mbox("X-Mozilla-Status: 0001", "Subject: not from Thunderbird"))
    assert outcomes(read("email", file)) == [outcome, "Hi"]


@pytest.mark.parametrize(
    ("name", "compress", "outcome"),
    [
        ("Trash.gz", gzip.compress, "deleted"),
        ("Junk.xz", lzma.compress, "spam"),
        ("Trash.old.gz", gzip.compress, "Hi"),
    ],
)
def test_a_compressed_thunderbird_folder_is_known_by_its_name(read, save, name, compress, outcome):
    file = save(name, compress(mbox("X-Mozilla-Status: 0001", "Subject: not from Thunderbird").encode()))
    assert outcomes(read("email", file)) == [outcome, "Hi"]


@pytest.mark.parametrize(
    ("charset", "codec", "text"),
    [
        ("windows-874", "cp874", "สวัสดี…"),
        ("ISO-8859-8-I", "iso8859_8", "שלום"),
        ("iso-8859-6-e", "iso8859_6", "مرحبا"),
        ("x-sjis", "shift_jis", "こんにちは"),
        ("Windows-31J", "cp932", "①こんにちは"),
        ("x-gbk", "gbk", "你好"),
        ("x-windows-949", "cp949", "안녕"),
        ("x-mac-roman", "mac_roman", "café"),
        ("cp-850", "cp850", "café"),
        ("unknown-8bit", "utf-8", "café"),
    ],
    ids=range(10),
)
def test_a_character_set_is_known_by_the_names_that_mail_gives_it(read, save, charset, codec, text):
    message = f"From: ann@example.com\nContent-Type: text/plain; charset={charset}\n\n{text}".encode(codec)
    assert outcomes(read("email", save("1.eml", message))) == [text]
