"""Mail that the standard library writes, and quotations in the styles of common mail programs."""

import csv
import gzip
import io
import mailbox
import random
from datetime import UTC, datetime
from email.message import EmailMessage

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.formats import mbox, spans, text_cuts
from pipelines.prepare import prepare
from pipelines.records.record import Record
from pipelines.sources.email import source as email
from pipelines.sources.email.aliases import read_aliases
from pipelines.sources.email.quoting import remove_quotations

SENT = datetime(2001, 5, 14, 23, 39, tzinfo=UTC)


def mail(text="Hello", sender="ann@example.com", subject="Plans", **how):
    message = EmailMessage()
    message["From"], message["Subject"], message["Date"] = sender, subject, "Mon, 14 May 2001 16:39:00 -0700 (PDT)"
    message.set_content(text, **how)
    return message


@pytest.fixture
def read_one(read, save):
    def result(message):
        (found,) = read("email", save("1.", message if isinstance(message, str | bytes) else bytes(message)))
        return found

    return result


EXPECTED = [Record(f"user{n % 4}@example.com", f'Café "{n}", ok\n\nFrom here on, {n}', SENT) for n in range(12)]
ENCODINGS = [{"cte": "base64"}, {"cte": "quoted-printable", "charset": "latin-1"}, {"cte": "8bit"}]
MAILS = [mail(r.text, f"User <{r.user}>", **ENCODINGS[n % 3]) for n, r in enumerate(EXPECTED)]


def as_mbox(path):
    box = mailbox.mbox(path)
    for message in MAILS:
        box.add(bytes(message))
    box.close()
    return path.read_bytes()


def as_csv(messages):
    csv.writer(text := io.StringIO()).writerows([("file", "message"), *(("allen-p/1.", m) for m in messages)])
    return text.getvalue()


def test_a_maildir_reads_without_its_servers_files(read, tmp_path, save):
    box = mailbox.Maildir(tmp_path / "box")
    for message in MAILS:
        box.add(bytes(message))
    save("box/dovecot.index", b"\0\1")
    assert sorted(read("email", tmp_path / "box")) == sorted(EXPECTED)


@pytest.mark.parametrize("form", ["plain", "crlf", "unescaped", "gzip", "csv"])
@pytest.mark.parametrize("span_bytes", [97, 700, 1 << 20])
def test_a_file_of_many_messages_reads_the_same_wherever_it_is_cut(read, save, tmp_path, monkeypatch, form, span_bytes):
    data = as_mbox(tmp_path / "written")
    name, content = {
        "plain": ("Inbox", data),
        "crlf": ("all.mbox", b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
        "unescaped": ("all.mbox", data.replace(b"\n>From ", b"\nFrom ")),
        "gzip": ("all.mbox.gz", gzip.compress(data)),
        "csv": ("emails.csv", as_csv(bytes(message).decode() for message in MAILS)),
    }[form]
    monkeypatch.setattr(spans, "SPAN_BYTES", span_bytes)
    monkeypatch.setattr(spans, "_CHUNK_BYTES", span_bytes // 3)
    monkeypatch.setattr(text_cuts, "PART_BYTES", span_bytes)
    assert read("email", save(name, content)) == EXPECTED


def test_a_csv_holds_text_that_is_already_decoded(read, save):
    message = bytes(mail("Café", charset="latin-1", cte="8bit")).decode("latin-1")
    assert read("email", save("emails.csv", as_csv([message])))[0].text == "Café"
    from_excel = save("excel.csv", as_csv([message]).encode("cp1252"))
    assert "--encoding" in read("email", from_excel)[0].problem
    assert read("email", from_excel, encoding="cp1252")[0].text == "Café"


def test_a_message_is_read_whatever_subject_it_is_named_after(read, save, tmp_path):
    for name in ("License renewal.eml", "readme first", "Dovecot is down.eml", "LICENSE", "README.txt"):
        save(name, bytes(mail(name)))
    assert [result.text for result in read("email", tmp_path)] == [
        "Dovecot is down.eml",
        "License renewal.eml",
        "readme first",
    ]


def test_another_csv_is_pointed_to_table(read, save):
    with pytest.raises(DataError, match="use the source table"):
        read("email", save("a.csv", "sender,body\nann@example.com,hello\n"))


@pytest.mark.parametrize(
    "spelling",
    [
        "Ann@Example.COM",
        '"Lee, Ann" <ann@example.com>',
        "Lee, Ann <ann@example.com>",
        "ann@example.com (Ann Lee)",
        "ann at example.com (Ann Lee)",
        '"bob@example.org" <ann+shop@example.com>',
        "=?utf-8?q?Ann_L=C3=A9e?=\n <ann@example.com>",
        "Ann Lée <'ann@example.com'>",
        "Ann Lee [mailto:ann@example.com]",
    ],
)
def test_every_spelling_of_a_sender_is_one_user(read_one, spelling):
    assert read_one(f"FROM: {spelling}\nTo: bob@example.org\n\nHello").user == "ann@example.com"


@pytest.mark.parametrize(
    "spellings",
    [
        ["annlee@gmail.com", "Ann.Lee@gmail.com", "ann.lee+x@googlemail.com"],
        ["ann@bücher.example", "Ann <ann@BÜCHER.example>", "ann@xn--bcher-kva.example"],
        ["zoé@example.com", "ZOE\u0301@example.com"],
    ],
    ids=range(3),
)
def test_other_names_of_one_mailbox_are_one_user(read_one, spellings):
    (user,) = {read_one(f"From: {spelling}\n\nHello").user for spelling in spellings}
    assert user != read_one("From: ann.lee@example.com\n\nHello").user


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("To: bob@example.org\n\nHello", "no_owner"),
        ("From: Ann Lee\n\nHello", "no_owner"),
        ("From: no.address@enron.com\n\nHello", "no_owner"),
        ("From: MAILER-DAEMON@example.com\n\nYour mail came back", "bot"),
        ("From: ann@example.com, bob@example.org\n\nHello", "malformed"),
        ("Shopping list\n", "malformed"),
        ("From: ann@example.com\nContent-Type: text/plain; charset=klingon\n\nHello", "malformed"),
        ("From: ann@example.com\n\n \n", "empty"),
        ("From: ann@example.com\n\n> Bob's words", "only_quoted"),
        ("From: ann@example.com\nSubject: FW: a joke\n\nBob's words, unmarked", "only_quoted"),
    ],
)
def test_mail_without_a_person_or_their_words_is_dropped_by_reason(read_one, message, reason):
    assert read_one(message).reason == reason


QUOTATIONS = {
    "marked": "On Mon, 14 May 2001 at 16:39, Bob <bob@example.org> wrote:\n> SECRET\n>> SECRET",
    "wrapped attribution": "On Mon, May 14, 2001 at 4:39 PM Bob <\nbob@example.org> wrote:\n\n> SECRET",
    "wrapped quotation": "> SECRET and\nSECRET\n> SECRET",
    "unmarked": "Bob Smith wrote:\nSECRET\n\nSECRET",
    "outlook": " -----Original Message-----\nFrom: \tSmith, Bob\nSent:\tMonday\n\nSECRET",
    "outlook without banner": "________________________________\nFrom: Bob Smith\nSent: Monday\nTo: Ann\n\nSECRET",
    "gmail forward": "---------- Forwarded message ---------\nFrom: Bob\n\nSECRET",
    "apple forward": "Begin forwarded message:\n\nSECRET",
    "notes forward": "---------------------- Forwarded by Ann Lee/HOU/ECT on 05/14/2001 \n04:39 PM -------\n\nSECRET",
    "notes reply": "Bob Smith@ENRON\n05/14/2001 04:39 PM\nTo: Ann Lee/HOU/ECT@ECT\ncc:\nSubject: SECRET\n\nSECRET",
    "groupwise": '>>> "Bob Smith" <bob@example.org> 05/14/01 04:39PM >>>\nSECRET',
    "phone": "On Monday, May 14, 2001, Bob<bob@example.org> wrote:   SECRET\n\nSECRET",
    "japanese": "2001年5月14日(月) 16:39 Bob <bob@example.org>:\nSECRET",
    "chinese": "Bob <bob@example.org> 于2001年5月14日周一 16:39写道：\nSECRET",
    "german": "Am 14.05.2001 um 16:39 schrieb Bob Smith <bob@example.org>:\nSECRET",
    "spanish": "El lun, 14 may 2001 a las 16:39, Bob (<bob@example.org>) escribió:\nSECRET",
    "italian": "Il giorno lun 14 mag 2001 alle ore 16:39 Bob <bob@example.org> ha scritto:\nSECRET",
    "portuguese": "Em seg., 14 de mai. de 2001 às 16:39, Bob <bob@example.org> escreveu:\nSECRET",
    "dutch": "Op ma 14 mei 2001 om 16:39 schreef Bob <bob@example.org>:\nSECRET",
    "swedish": "Den mån 14 maj 2001 kl 16:39 skrev Bob <bob@example.org>:\nSECRET",
    "polish": "pon., 14 maj 2001 o 16:39 Bob <bob@example.org> napisał(a):\nSECRET",
    "russian": "-------- Исходное сообщение --------\nОт: Bob\n\nSECRET",
    "russian gmail": "пн, 14 мая 2001 г. в 16:39, Bob <bob@example.org>:\nSECRET",
    "french": "De : Bob Smith\nEnvoyé : lundi 14 mai 2001\nObjet : SECRET\n\nSECRET",
}


@pytest.mark.parametrize("style", QUOTATIONS)
def test_quoted_and_forwarded_text_goes(style):
    assert remove_quotations(f"Agreed.\n\nAnn\n\n{QUOTATIONS[style]}\n") == "Agreed.\n\nAnn"


@pytest.mark.parametrize("seed", range(5))
def test_no_quoted_word_survives_a_thread_of_mixed_styles(seed):
    rng = random.Random(seed)
    for _ in range(40):
        thread = "SECRET"
        for style in rng.choices(list(QUOTATIONS), k=4):
            marked = style in ("marked", "wrapped attribution", "wrapped quotation")
            earlier = "\n".join("> " * marked + line for line in thread.split("\n"))
            thread = f"SECRET\n\n{QUOTATIONS[style]}\n{earlier}"
        assert remove_quotations(thread.replace("SECRET", "Mine", 1)) == "Mine"


def test_answers_between_quotations_stay():
    assert remove_quotations("Bob wrote:\n> One?\n\nYes.\n\n> Two?\n\nNo.") == "Yes.\n\nNo."


@pytest.mark.parametrize(
    "text", ["Please come.\nDate: Monday\nSubject: budgets\nBring 3 > 2 pens", "From now on,\nI wrote it.\n\n--\nAnn"]
)
def test_a_senders_own_words_that_resemble_markers_stay(text):
    assert remove_quotations(text) == text


@pytest.mark.parametrize(
    "quotation",
    [
        "<blockquote type=cite><p>SECRET</p></blockquote>",
        '<div class="gmail_quote">SECRET</div>',
        "<hr><div><b>From:</b> Bob<br><b>Sent:</b> Monday</div><p>SECRET</p>",
    ],
)
def test_quotations_in_html_go(read_one, quotation):
    assert (
        read_one(mail(f"<style>p {{}}</style><p>Mine &amp; more</p>{quotation}", subtype="html")).text == "Mine & more"
    )


def test_attachments_and_attached_mail_are_not_the_senders(read_one):
    message = mail("Mine", subject="Fwd: plans")
    message.add_alternative("<p>Mine, in HTML</p>", subtype="html")
    message.add_attachment("SECRET", filename="notes.txt")
    message.add_attachment(mail("SECRET", "bob@example.org"), disposition="inline")
    assert read_one(message).text == "Mine"
    message = mail("")
    message.add_attachment(mail("SECRET", "bob@example.org"), disposition="inline")
    assert read_one(message).reason == "empty"


def test_an_unmarked_forward_with_an_html_copy_is_not_the_senders(read_one):
    message = mail("SECRET", subject="Fwd: plans")
    message.add_alternative("<p>SECRET</p>", subtype="html")
    assert read_one(message).reason == "only_quoted"


def test_aliases_join_a_persons_addresses_and_an_erasure_covers_them_all(save, tmp_path, contents):
    for name in ("ann", "a.lee", "alee", "bob", "robert"):
        save(f"mail/{name}.eml", bytes(mail(f"by {name}", f"{name}@example.com")))
    lines = "Ann@example.com, a.lee@example.com\nalee@example.com;a.lee@example.com\nbob@example.com robert@example.com"
    options = {
        "aliases": save("mail/aliases.txt", lines),
        "exclude_users": save("gone.txt", "Rob <robert@example.com>"),
    }
    result = prepare("email", tmp_path / "mail", tmp_path / "out", validation_share=0, test_share=0, **options)
    users = {user: sorted(texts) for user, texts in contents(tmp_path / "out")["train"].items()}
    assert users == {hash_user("a.lee@example.com"): ["by a.lee", "by alee", "by ann"]}
    assert (result["read"], result["dropped"]) == (5, {"excluded_user": 2})


def nested(depth):
    return "".join(f"Content-Type: multipart/mixed; boundary={n}\n\n--{n}\n" for n in range(depth))


@pytest.mark.parametrize(
    ("headers", "problem"),
    [
        (nested(101), "limit of 100 levels"),
        ("Content-Type: message/rfc822\n\n" * 5000, "limit of 100 levels"),
        (f'Content-Type: text/plain; a="{";" * 500}\n', "limit of 500 parameters"),
        ("Content-Type: text/plain; charset*=a; charset*0=b\n", "parameters are broken"),
        ("Content-Type: multipart/mixed; boundary*=a; boundary*0=b\n", "parameters are broken"),
        ("Content-Type: text/html\n\n" + "<div>" * 20_001, "limit of 20,000 tags"),
    ],
    ids=range(6),
)
def test_a_message_that_would_stall_or_break_the_parser_costs_only_itself(read_one, headers, problem):
    assert problem in read_one(f"From: ann@example.com\n{headers}\nHello").problem


def test_a_message_at_the_limit_of_nesting_is_read(read_one):
    assert read_one(f"From: ann@example.com\n{nested(100)}\nHello").text == "Hello"


def test_a_message_over_the_size_limit_is_refused(read_one, monkeypatch):
    monkeypatch.setattr(email, "MAX_MESSAGE_SIZE", 1 << 20)
    monkeypatch.setattr(mbox, "MAX_MESSAGE_SIZE", 1 << 20)
    for envelope in ("", "From ann\n"):
        with pytest.raises(DataError, match="over the limit of 1 MiB"):
            read_one(f"{envelope}From: ann@example.com\n\n{'x' * (2 << 20)}")


@pytest.mark.parametrize("line", ["Ann (ann@x.com), Ann (ann@y.com)", "ann@x.com/ann@y.com", "[ann@x.com]:ann@y.com"])
def test_aliases_are_found_whatever_stands_around_them(save, line):
    aliases = read_aliases(UPath(save("aliases.txt", f"b/hou@x.com, b@y.com\n{line}\n")))
    assert (aliases["ann@y.com"], aliases["b@y.com"]) == ("ann@x.com", "b/hou@x.com")


def test_aliases_that_run_together_are_refused(save):
    with pytest.raises(DataError, match=r"line 2: .*commas"):
        read_aliases(UPath(save("aliases.txt", "b@x.com, b@y.com\nann@x.com+ann@y.com\n")))


def test_a_mailboxs_dotted_folders_are_read_and_other_hidden_files_are_named(read, save, tmp_path, caplog):
    for folder in ("cur", ".Sent/cur", ".Archive.2024/new", ".notes"):
        save(f"Maildir/{folder}/1", f"From: ann@example.com\n\nWritten in {folder}\n")
    save("Maildir/.DS_Store", b"\0")
    texts = {record.text for record in read("email", tmp_path / "Maildir")}
    assert texts == {"Written in cur", "Written in .Sent/cur", "Written in .Archive.2024/new"}
    assert ".notes is hidden, so it is not read. " in caplog.text
