"""Markers of quoted and forwarded text that are known by their shape, and a sender's own text that resembles them."""

import textwrap
import time

import pytest

from pipelines.sources.email.quoting import remove_quotations

MINE = "Agreed.\n\nAnn"
BOB = "Bob van der Veld <bob@example.org>"
ATTRIBUTIONS = {
    "no colon": f"On Mon, 4 Mar 2024 18:03:11 -0500 {BOB} wrote",
    "no colon or address": "On Mon, 4 Mar 2024 18:03:11 -0500 Bob van der Veld wrote",
    "zoho": f"---- On Mon, 04 Mar 2024 09:12:40 +0100 {BOB} wrote ----",
    "zoho in czech": f"---- Dne po, 04 bře 2024 09:12:40 +0100 {BOB} sdělil ----",
    "dutch": f"Op 4 maart 2024 08:15 schreef {BOB}:",
    "name first": f"{BOB} kirjoitti ma 4. maalisk. 2024 klo 8.15:",
    "verb in the middle": 'Den 04.03.2024 08.15 skrev "Bob van der Veld" <bob@example.org> följande:',
    "vietnamese": f"Vào Th 2, 4 thg 3, 2024 vào lúc 08:15 {BOB} đã viết:",
    "indonesian": f"Pada tanggal Sen, 4 Mar 2024 pukul 08.15 {BOB} menulis:",
    "hebrew": "\u202bבתאריך יום ב׳, 4 במרץ 2024 ב-8:15 מאת "
    "\u202aBob\u202c\u200f <\u202abob@example.org\u202c\u200f>:\u202c",
    "arabic digits": f"في الاثنين، ٤ مارس ٢٠٢٤ في ٨:١٥ ص تمت كتابة ما يلي بواسطة {BOB}:",
    "korean": f"2024년 3월 4일 (월) 오전 8:15, {BOB}님이 작성:",
    "no verb or colon": f"понедельник, 4 марта 2024 г., 08:15 +03:00 от {BOB}",
    "bare address": "Dana 4. 3. 2024. u 08:15 korisnik bob@example.org je napisao:",
    "mailto": "2024. március 4. 8:15 időpontban Bob van der Veld [mailto:bob@example.org] üzente:",
    "list archive": "Pada 4 Mar 2024 08.15, Bob van der Veld <bob at example.org> menulis:",
    "no address": "W dniu 4.03.2024 o 08:15, Bob van der Veld pisze:",
}


def wrapped(line, width):
    """As Gmail wraps, which may break after an address's opening bracket."""
    lines = textwrap.wrap(line.replace(" <", " < "), width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("< ", "<")


@pytest.mark.parametrize("style", ATTRIBUTIONS)
def test_an_attribution_goes_whole_wherever_it_is_wrapped(style):
    for width in [*range(44, 80), 400]:
        for quotation in ("\nSECRET\n\nSECRET", "\n> SECRET"):
            text = f"{MINE}\n\n{wrapped(ATTRIBUTIONS[style], width)}\n{quotation}\n"
            assert remove_quotations(text) == MINE, text


@pytest.mark.parametrize("style", sorted(ATTRIBUTIONS.keys() - {"no verb or colon"}))
@pytest.mark.parametrize("mine", ["Thanks,\nAnn", "I will be at the front door at 10:00 on 5 March 2024, as agreed."])
def test_the_senders_line_right_above_an_attribution_stays(style, mine):
    assert remove_quotations(f"{mine}\n{wrapped(ATTRIBUTIONS[style], 60)}\nSECRET") == mine


def test_answers_below_a_wrapped_attribution_stay():
    text = f"{wrapped(ATTRIBUTIONS['vietnamese'], 62)}\n> One?\n\nYes.\n\n> Two?\n\nNo."
    assert remove_quotations(text) == "Yes.\n\nNo."


POLISH = ["Od: Bob <bob@example.org>", "Data: poniedziałek, 4 marca 2024 o 08:15", "Do: Ann", "Temat: SECRET"]
BY_NAME = "Lähettäjä: Bob\nLähetetty: maanantai 4. maaliskuuta 2024 8.15\nVastaanottaja: Ann\nAihe: SECRET"
COPIES = {
    "headers": "\n".join(POLISH),
    "headers as paragraphs": "\n\n".join(POLISH),
    "bold headers": "\n".join(f"*{line}".replace(":", ":*", 1) for line in POLISH),
    "indented headers": textwrap.indent("\n".join(POLISH), "    "),
    "subject first": "-------- Treść przekazanej wiadomości --------\n" + "\n".join(reversed(POLISH)),
    "wrapped sender": "Feladó: Bob van der Veld <\nbob@example.org>\nTárgy: SECRET",
    "values on their own lines": "Kimden:\nbob@example.org\nKime:\nAnn\nKonu:\nSECRET",
    "no date": "Fra: bob@example.org\nTil: Ann\nEmne: SECRET",
    "japanese": "差出人： Bob <bob@example.org>\n送信日時： 2024年3月4日 8:15",
    "hindi": "प्रेषक: Bob <bob@example.org>\nविषय: SECRET",
    "hebrew": "\u200fמאת: Bob <bob@example.org>\n\u200fנושא: SECRET",
    "names only": f"________________________________\n{BY_NAME}",
    "a sender under a banner": "----- Pesan Asli -----\nDari: bob@example.org",
    "headers on one line": "----- Mesaj redirecționat ----- De la: Bob <bob@example.org>Către: Ann",
    "zoho on one line": f"{ATTRIBUTIONS['zoho']} SECRET",
    "a number for a subject": "Feladó: Bob <bob@example.org>\nCímzett: ann@example.com\nTárgy: 20240304123",
    "under a signature": "Tel: +44 20 7946 0958\nFeladó: Bob <bob@example.org>\nCímzett: ann@example.com",
    "arabic letter marks": "\u061cمن: Bob <bob@example.org>\n\u061cالموضوع: SECRET",
    "unbreakable spaces in headers": "De\xa0: Bob\nÀ\xa0: Ann",
    "unbreakable spaces in a verb": "Le 4 mars, Bob a\xa0écrit\u202f:",
    "a separate accent": "Le 4 mars, Bob a e\u0301crit :",
    "after a long line": "Yes. " * 100 + f"{ATTRIBUTIONS['dutch']} SECRET",
    "ending a long line": "Yes. " * 100 + ATTRIBUTIONS["dutch"],
    "android": "---- Bob van der Veld wrote ----",
    "phone": f"{ATTRIBUTIONS['indonesian']} SECRET",
    "wrapped phone": f"{wrapped(ATTRIBUTIONS['dutch'], 50)} SECRET",
}


@pytest.mark.parametrize("style", COPIES)
def test_a_copied_message_goes_in_any_language(style):
    assert remove_quotations(f"FYI: see below\n\n{COPIES[style]}\n\nSECRET") == "FYI: see below"


def test_the_senders_words_keep_their_spelling():
    assert remove_quotations("Pay\xa0it, Rene\u0301.\n> SECRET") == "Pay\xa0it, Rene\u0301."


def test_headers_without_an_address_or_a_rule_are_known_by_the_mails_own_subject():
    text = f"{MINE}\n\n{BY_NAME}\n\nSECRET"
    assert remove_quotations(text, "VL: [staff] VS: SECRET") == MINE
    assert remove_quotations(text, "SECRET") == text


@pytest.mark.parametrize(
    "text",
    [
        "Tel: 713-853-2001\nFax: 01.23.45.67.89\nEmail: ann@example.com <mailto:ann@example.com>",
        "Office: +1 (713) 853 1234\nWork: ann@example.com\nHome: ann@example.org",
        "Name: Ann Lee\nTitle: Director\nE-mail: ann@example.com",
        "Login: ann@example.com\nPassword: as before",
        "----------\nWhen: 4 March 2024 10:00\nWhere: Room 5\nWho: all of us\nTopic: budgets",
        "Note: it is late\n\nQuestions: ann@example.com\n\nPS: bring pens",
        "The agenda for 4 March 2024 at 10:00:",
        "On 4 March 2024 I wrote\na letter to the bank.",
        f"Please meet {BOB} on 4 March 2024 at 10:00.",
        f"Send these to {BOB}:",
        f"Ask {BOB} by 10:30: he knows.",
        "Write to bob@example.org before 4 March 2024 at 10:00 please. The form is here:",
        "---- Minutes of 4 March 2024 ----",
    ],
    ids=range(13),
)
def test_a_senders_own_words_of_a_similar_shape_stay(text):
    whole = f"Hello,\n\n{text}\n\nMore of mine."
    assert remove_quotations(whole, "Re: plans") == whole


@pytest.mark.parametrize("piece", ["--- a ", "a: b@c.d\n", "<a@b.c> 1:", "a:\n\n", "---a\n", "wrote: ", "Op 1 "])
def test_a_long_run_of_near_markers_takes_little_time(piece):
    start = time.process_time()
    remove_quotations(piece * 10_000, "Re: " * 400)
    assert time.process_time() - start < 2


LOTUS_TABLES = {
    "a cell to a line": f"{BOB}\n03/04/2024 08:15 AM\n\nTo\nAnn <ann@example.org>\ncc\n\nSubject\nSECRET",
    "in columns": f"{'Bob/Sales/Acme':>30}\n{'03/04/2024 08:15 AM':>30}{'To':>40}\n{'Ann':>45}\n{'cc':>70}\n\n"
    f"{'Subject':>70}\n{'SECRET':>45}",
}


@pytest.mark.parametrize("layout", LOTUS_TABLES)
def test_headers_in_a_table_with_no_colons_open_a_copied_message(layout):
    assert remove_quotations(f"{MINE}\n\n\n{LOTUS_TABLES[layout]}\n\n\nSECRET") == MINE


def test_a_senders_own_line_that_says_to_stays():
    text = "To\nThe Manager\nAcme\n\nSubject\nMy leave\n\nI will be away on Monday."
    assert remove_quotations(text) == text
