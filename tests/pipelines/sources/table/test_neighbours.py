"""If two inputs differ by one user and both can be read, every other user's records are the same in both."""

import csv
import io
import itertools
import json
import random

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.prepare import prepare
from pipelines.records.record import MAX_RECORD_SIZE, Record
from pipelines.sources import open_source

TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
DATES = ["31/01/2024", "01/31/2024", "01/02/2024", "01.02.2024", "31.01.2024", "03/03/2024", "2024-01-02", "", "x"]


def phrase(rng, bits):
    return "".join(rng.choices(bits, k=rng.randint(1, 4)))


def unquoted_tsv(rng, users):
    """As most programs write it: the text as it is, which may hold quotes and tabs."""
    columns = rng.choice([["user", "text"], ["user", "text", "note"], ["text", "user", ""], ["text", "user", "blank"]])
    bits = ['"', '"', '"q"', "word", "word", " ", "\t", "\tu1"]
    rows = [{"user": user, "text": phrase(rng, bits), "note": "n", "": "", "blank": ""} for user in users]
    lines = ["\t".join(row[column] for column in columns) + "\n" for row in rows]
    return {"a.tsv": ("\t".join(columns) + "\n", list(zip(users, lines, strict=True)))}, {}


def quoted_file(rng, users):
    """As a CSV library writes it. A line of someone's text may look like another header."""
    name, delimiter = rng.choice([("a.csv", ","), ("a.tsv", "\t")])
    bits = ['"', "word", "\n", delimiter, f"\nuser{delimiter}text\n", "\ntext\n"]

    def line(*cells):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
        return text.getvalue()

    rows = [(user, line(user, phrase(rng, bits), "answer")) for user in users]
    return {name: (line("user", "prompt", "response"), rows)}, {}


def dated_csv(rng, users):
    rows = [(user, f"{rng.choice([user, user, ''])},word,{rng.choice(DATES)}\n") for user in users]
    return {"a.csv": ("user,text,day\n", rows)}, {"date_field": "day"}


def json_layouts(rng, users):
    """A file for each user, so that any of them may be the first."""
    values = {"text": ["word", "42", ""], "messages": [TURNS, None, "3"], "prompt": ["ask"], "response": ["say"]}
    values["completion"] = ["end"]
    usual = rng.sample(list(values), rng.randint(1, 3))
    files = {}
    for user in users:
        names = usual if rng.random() < 0.6 else rng.sample(list(values), rng.randint(1, 3))
        line = json.dumps({"user": user} | {name: rng.choice(values[name]) for name in names}) + "\n"
        files.setdefault(f"{user}.jsonl", ("", []))[1].append((user, line))
    return files, {}


def json_spellings(rng, users):
    rows = []
    for user in users:
        ids = dict.fromkeys(rng.sample(["id", "ID", "Id"], rng.choice([1, 1, 2])), user)
        rows.append((user, json.dumps(ids | {"text": "word"}) + "\n"))
    return {"a.jsonl": ("", rows)}, {"user_field": "id"}


def chats_or_texts(rng, users):
    rows = [(user, json.dumps({"user": user, "messages": rng.choice([TURNS, "word"])}) + "\n") for user in users]
    return {"a.jsonl": ("", rows)}, {"text_field": "messages"}


def inner_records(rng, users):
    """Pages of records without an extension. A text may look like the end of its page and the start of another."""
    texts = ["word", '"}]}\n{"data": [{"user": "u1", "text": "forged"}]}', "]}", ""]
    rows = []
    for user in users:
        record = {rng.choice(["user", "user", "User", "bot"]): user, "text": rng.choice(texts)}
        page = {"user": user, "data": rng.choice([[record], [record, 3], record, None])}
        rows.append((user, json.dumps(page if rng.random() < 0.9 else {"user": user}) + "\n"))
    return {"pages": ("", rows)}, {"records_field": "data", "format": "jsonl"}


def files_that_lack_fields(rng, users):
    """A file for each user, in which any field may be absent, and a prompt may be a text or a list of turns."""
    files = {}
    for user in users:
        row = {"user": user, "system": "rule", "input": "more"}
        row = {name: value for name, value in row.items() if rng.random() < 0.7}
        row |= {name: rng.choice(["word", TURNS, repr(TURNS), '[{"a": 1}]']) for name in ("prompt", "response")}
        files.setdefault(f"{user}.jsonl", ("", []))[1].append((user, json.dumps(row) + "\n"))
    return files, {"prompt_field": ["prompt", "input"], "system_field": "system"}


def named_speakers(rng, users):
    """Turns name roles, people or authors, among them the other users."""
    rows = []
    for user in users:
        key = rng.choice(["from", "author_id"])
        turns = [{key: rng.choice([user, user, "u1", "human", "desk"]), "body": "word"} for _ in range(2)]
        rows.append((user, json.dumps({"user": user, "messages": turns}) + "\n"))
    return {"a.jsonl": ("", rows)}, {"agent_role": "desk"}


def formatted_dates(rng, users):
    files, options = dated_csv(rng, users)
    return files, options | {"date_format": "%d/%m/%Y"}


def own_reply_chains(rng, users):
    """Each user's rows, and the answers to them, reply only to that user's rows or to a message that is missing."""
    rows = []
    for number, user in enumerate(users):
        parent = rng.choice(["", "gone", *(f"a{n}" for n, other in enumerate(users[:number]) if other == user)])
        rows += [(user, f"q{number},{parent},{number},user,{user},word\n"), (user, f"a{number},q{number},9,bot,x,hi\n")]
    rng.shuffle(rows)
    return {"a.csv": ("id,to,order,role,user,text\n", rows)}, {"reply_field": "to", "drop_shared": True}


@pytest.mark.parametrize(
    ("make", "trials"),
    [
        *((make, 250) for make in (unquoted_tsv, quoted_file, dated_csv, json_layouts, json_spellings, chats_or_texts)),
        *((make, 80) for make in (inner_records, files_that_lack_fields, named_speakers, formatted_dates)),
        (own_reply_chains, 40),
    ],
)
def test_removing_a_user_changes_nobody_elses_records(joined, save, make, trials):
    rng, compared = random.Random(0), 0

    def records(files, options, without=None):
        kept = {name: [line for user, line in rows if user != without] for name, (_, rows) in files.items()}
        paths = [save(name, files[name][0] + "".join(lines)) for name, lines in kept.items() if lines]
        try:
            return [result for result in joined(*paths, **options) if isinstance(result, Record)]
        except DataError:
            return None

    for _ in range(trials):
        users = ["u1", "u2", *rng.choices(["u1", "u2", "u3"], k=rng.randint(0, 2))]
        rng.shuffle(users)
        files, options = make(rng, users)
        everyone = records(files, options)
        for user in sorted(set(users)):
            others = None if everyone is None else records(files, options, without=user)
            if others is not None:
                assert others == [record for record in everyone if record.user != user], (files, user)
                compared += 1
    assert compared > 50


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"conversation_field": "chat", "drop_shared": True}, "one customer can cost another a thread"),
        ({"reply_field": "to"}, "one person's rows can join or split another's conversations"),
    ],
)
def test_where_a_user_can_change_anothers_records_the_release_says_so_whatever_the_data(
    joined, save, tmp_path, options, sentence
):
    bobs = "1,2,1,2,user,bob,me too\n"
    rows = f"chat,id,to,order,role,user,text\n1,1,,1,user,ann,a\n{bobs}1,3,2,3,user,ann,b\n1,4,3,4,bot,ann,c\n"
    rows += "1,5,4,5,bot,,d\n" * ("drop_shared" in options)
    paths = save("with.csv", rows), save("without.csv", rows.replace(bobs, ""))
    with_bob, without_bob = ([result for result in joined(path, **options) if result[0] == "ann"] for path in paths)
    assert with_bob != without_bob
    first, second = (open_source("table", [path], UPath(tmp_path / "out"), options).not_covered for path in paths)
    assert first == second
    assert sentence in first[-1]


@pytest.mark.parametrize("content", ['text\n"first\nsecond\nsix feet 2"\n', 'id\ttext\n\t"first\n\tsecond\n\tthird"\n'])
def test_one_example_does_not_swallow_others(read, save, content):
    with pytest.raises(DataError, match="--tsv-quotes text"):
        read("table", save("a.tsv", content), example_level=True)
    assert len(read("table", save("a.tsv", content), example_level=True, tsv_quotes="text")) == 3


def test_a_tab_in_a_text_does_not_give_it_to_another_user(read, save):
    forged, honest = read("table", save("a.tsv", "text\tuser\tnote\nforged\t1\t3\t\nmine\t2\t\t\n"))
    assert (forged.reason, honest) == ("malformed", Record("2", "mine"))


@pytest.mark.parametrize(
    "content",
    [
        'prompt\tuser\tresponse\nforged\t1\t"x\t3\ty"\n',
        'prompt\tuser\tresponse\n"x\t3\ty"\t1\tforged\n',
        'user\ttext\n1\t"open\n\tanonymous\n\tsix feet 2"\n',
        'user\ttext\n1\t"open\n\tanonymous\n\tsix feet 2"\n3\tends in a tab\t\n',
        'title\tuser\ttext\n"x\t1\ty"\t2\tforged\n',
        'prompt\tresponse\tuser\t\n"open\tshut"\t1\t2\n',
        'user\ttext\n\t"open\n5\tsix feet 1"\n3\tends in a tab\t\n',
    ],
)
def test_quotes_that_could_give_a_user_someone_elses_text_stop_the_job(read, save, content):
    with pytest.raises(DataError, match="--tsv-quotes"):
        read("table", save("a.tsv", content))


def records_unless_stopped(read, path):
    try:
        return [result for result in read("table", path) if isinstance(result, Record)]
    except DataError as error:
        assert "--tsv-quotes" in str(error)
        return None


@pytest.mark.parametrize("header", ["user\ttext\n", "text\tuser\n"])
def test_every_short_unquoted_tsv_reads_as_its_rows_do_alone(read, save, header):
    texts, compared = ['"open', 'shut"', "tab\t", "plain"], 0
    lines = [header.replace("user", user).replace("text", text) for user in ("", "1") for text in texts]
    alone = {line: records_unless_stopped(read, save("a.tsv", header + line)) for line in lines}
    for rows in itertools.product(lines, repeat=3):
        together = records_unless_stopped(read, save("a.tsv", header + "".join(rows)))
        if together is not None:
            assert together == [record for line in rows for record in alone[line]], rows
            compared += 1
    assert compared > 200


def test_no_texts_around_an_id_give_their_row_to_another_user(read, save):
    texts = ["word", '"open', 'shut"', "a\t2\tb", 'shut"\t2\tb', 'a\t2\t"open', '"a\t2', '2\tb"', "tab\t"]
    owners = set()
    for prompt, response in itertools.product(texts, repeat=2):
        path = save("a.tsv", f"prompt\tuser\tresponse\n{prompt}\t1\t{response}\n")
        owners |= {record.user for record in records_unless_stopped(read, path) or []}
    assert owners == {"1"}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('day\tuser\ttext\n2024-01-31\t1\t"a\tb"\n', {"date_field": "day"}),
        ('stars\tuser\ttext\n5\t1\t"a\tb"\n', {"label_field": "stars"}),
        ('text\tuser\tday\n"a\tb"\t1\t2024-01-31\n', {"date_field": "day"}),
    ],
)
def test_a_quoted_text_may_hold_a_tab_beside_dates_and_labels(read, save, content, options):
    (record,) = read("table", save("a.tsv", content), **options)
    assert (record.user, record.text) == ("1", "a\tb")


def test_a_conversations_id_cannot_open_a_quote_that_hides_the_users_id(read, save):
    path = save("a.tsv", 'chat\tuser\trole\torder\ttext\n"c\t1\tuser\t1\tx"\t2\tuser\t1\tforged\n')
    with pytest.raises(DataError, match="--tsv-quotes"):
        read("table", path, conversation_field="chat")


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize(
    "content", ['prompt\tuser\tresponse\n"open\t1\tshut"', 'user\tprompt\tresponse\n1\t"open\tshut"']
)
def test_a_last_row_whose_quotes_enclose_its_tabs_is_malformed_and_not_truncated(read, save, content, ending):
    (row,) = read("table", save("a.tsv", content + ending))
    assert row.reason == "malformed"


def test_a_whole_file_without_users_is_not_called_truncated(read, save):
    _, row = read("table", save("a.tsv", 'prompt\tresponse\np\tr\n"a\tb"'), example_level=True)
    assert row.reason == "malformed"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_byte_order_marks_at_the_start_of_a_part_uncover_no_quote(read, save, monkeypatch, encoding):
    monkeypatch.setattr("pipelines.formats.text_cuts.PART_BYTES", 10)
    path = save("a.tsv", 'text\tuser\n\ufeff\ufeff"open\t1\nmine\t2\nshut"\t1\n')
    assert Record("2", "mine") in read("table", path, encoding=encoding)


@pytest.mark.parametrize("first_row", ['1,",a",n,m\r\n', ""])
@pytest.mark.parametrize("part_bytes", [10, 1 << 20])
def test_a_line_break_in_a_column_name_opens_no_quote_in_the_rows(read, save, monkeypatch, first_row, part_bytes):
    monkeypatch.setattr("pipelines.formats.text_cuts.PART_BYTES", part_bytes)
    path = save("a.csv", f'user,text,"note\n",more\r\n{first_row}2,mine,n,m\r\n3,",b",n,m\r\n')
    assert read("table", path) == [Record("1", ",a")] * bool(first_row) + [Record("2", "mine"), Record("3", ",b")]


@pytest.mark.parametrize("names", [("user", "note\nx", "text"), ("note\n\n", "user", "text")])
@pytest.mark.parametrize("first_user", [1, 2])
def test_a_wrapped_header_is_found_before_any_text_that_looks_like_one(read, save, names, first_user):
    records = [Record(str(user), "see\nuser,x,text\nend" if user % 2 else "mine") for user in range(first_user, 5)]
    writer = csv.DictWriter(content := io.StringIO(), names)
    writer.writeheader()
    writer.writerows({"user": record.user, "text": record.text} for record in records)
    assert read("table", save("a.csv", content.getvalue())) == records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '"Export\n"\r\nid,user,text\r\na,2,mine\r\nb,1,",user,text\nz,3,forged"\r\nc,3,ours\r\n'),
        ("a.tsv", '"Export\nid\tuser\ttext\na\t2\tmine\nb\t1\tx"\tuser\ttext\nc\t3\tours\n'),
        ("a.csv", 'id\tuser\ttext\tsize, "in\na\t2\tmine\tn\nb\t1\tx",user,text,\tn\nc\t3\tours\tn\n'),
    ],
)
def test_a_row_that_closes_a_quote_from_above_does_not_become_the_header(read, save, name, content):
    with pytest.raises(DataError, match="a quote in the header is still open"):
        read("table", save(name, content))


def test_a_first_name_that_only_begins_with_a_quotation_does_not_make_a_quoted_header(read, save):
    path = save("a.tsv", '"Best" answer\tuser\ttext\na\t1\t"open\nb\t2\tmine\nc\t1\tshut"\n')
    with pytest.raises(DataError, match="--tsv-quotes"):
        read("table", path)
    assert Record("2", "mine") in read("table", path, tsv_quotes="text")


def test_a_text_in_a_later_file_does_not_supply_the_header_of_the_first(read, save):
    first = save("a.csv", "user,text\n1,hi\n")
    second = save("b.csv", 'user,prompt,response\n2,ask,say\n3,"see\nuser,text\n2,forged\nend",r\n')
    with pytest.raises(DataError, match=r"b.csv seems to have another layout.*response or --text-field text"):
        read("table", first, second)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('user,text,"note\n2,mine,n\n', "line 1: a quote in the header is still open"),
        ('user\ttext\t"note\n2\tmine\tn\n1\ta\tn"\n', "line 1: a quote in the header is still open.*--tsv-quotes"),
        (
            '"id\tuser\ttext\na\t1\tx"\tuser\ttext\nb\t2\tmine\nc\t3\tx"\tuser\ttext\n',
            "line 1: a quote in the header is still open",
        ),
        (
            'user,text,"Columns:\nuser,text,note\n"\r\n1,",a",n\r\n2,mine,n\r\n3,",b",n\r\n',
            "line 2: a quote in the header is still open",
        ),
        ('user,prompt,response,"x\nuser,text\n"\r\n1,",a",r,n\r\n2,mine,,\r\n3,",b",r,n\r\n', "line 2: a quote in"),
        ('user;text;see,user,text\r\n1;"hi\nx,2,forged\nbye";z\r\n2;mine;z\r\n', "reads with two delimiters"),
        ('a,"b,;"\r\n";user;text;,",user,text\r\nx,1,;;2;forged;\r\nx,2,mine\r\n', "line 2: .* two delimiters"),
        ('"Title\n"\r\na,b,",c",user,text,note\r\nx,y,2,1,hi,\r\n', "line 2: a quote here may close a title"),
        ('"a\tb"\tuser\ttext\nx\t2\tforged\t\n', "enclose a tab.*--tsv-quotes"),
        ('n\t"a\tb"\tuser\ttext\tnote\nn\tx\t2\t1\thi\t\n', "enclose a tab.*--tsv-quotes"),
    ],
)
def test_a_header_that_reads_in_two_ways_is_refused(read, save, content, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.csv", content))


def test_a_wrapped_tsv_header_is_read_once_its_quotes_are_known_to_enclose_it(read, save):
    path = save("a.tsv", '"Row\nno."\tuser\ttext\n1\t2\tmine\n')
    with pytest.raises(DataError, match="--tsv-quotes syntax"):
        read("table", path)
    assert read("table", path, tsv_quotes="syntax") == [Record("2", "mine")]
    assert [record.text for record in read("table", path, public=True)] == ["mine"]
    quoted = save("b.tsv", '"user"\t"text"\t"Rating\n(1-5)"\n"2"\t"mine"\t"5"\n')
    assert read("table", quoted) == [Record("2", "mine")]


@pytest.mark.parametrize("names", [("user", "text", "Your\nscore"), ("Row\nno.", "user", "text", "Your\nscore")])
def test_the_option_lets_any_name_in_a_tsv_header_be_wrapped(read, save, names):
    writer = csv.DictWriter(content := io.StringIO(), names, delimiter="\t")
    writer.writeheader()
    writer.writerow({"user": "2", "text": "mine"})
    assert read("table", save("a.tsv", content.getvalue()), tsv_quotes="syntax") == [Record("2", "mine")]


@pytest.mark.parametrize("content", ["\ttext\n0\thi\n", "text\t\nhi\t\n"])
def test_tabs_may_divide_a_csv_with_one_named_column(read, save, content):
    assert [record.text for record in read("table", save("a.csv", content), example_level=True)] == ["hi"]


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        'user,text,"Kind (image|text|video)"\n1,hi,x\n',
        "user\ttext\tmedia (image, text, video)\n1\thi\tx\n",
        "user,\ttext\n1,\thi\n",
    ],
)
def test_a_columns_name_may_hold_another_delimiter(read, save, content, public):
    name = "a.csv" if content.startswith("user,") else "a.tsv"
    assert [record.text for record in read("table", save(name, content), public=public)] == ["hi"]


def test_quotes_that_are_text_join_no_names(read, save):
    path = save("a.tsv", 'n\t"a\tb"\tuser\ttext\tnote\nn\tx\t2\t1\thi\t\n')
    assert read("table", path, tsv_quotes="text") == [Record("1", "hi")]


def test_a_name_that_begins_with_a_quote_hides_no_later_name(read, save):
    path = save("a.tsv", 'user\t"note\ttext\n1\tuser\ttext\n2\t2\tmine\n')
    assert read("table", path) == [Record("1", "text"), Record("2", "mine")]


def test_a_row_below_the_header_may_name_the_fields_of_another_layout(read, save):
    path = save("a.tsv", '"user"\t"role"\t"channel"\t"text"\n"1"\t"user"\t"messages"\t"a\nb"\n')
    assert read("table", path) == [Record("1", "a\nb")]


def test_a_quoted_field_too_long_to_parse_forges_no_rows(read, save):
    forged_rows = ("\n2\t" + "y" * (MAX_RECORD_SIZE // 2)) * 5
    with pytest.raises(DataError, match=r"line 3: .* over the limit of 32 MiB"):
        read("table", save("a.tsv", f'user\ttext\n2\tmine\n1\t"x{forged_rows}\n2\tend"\n'))


def test_a_header_may_have_a_second_byte_order_mark_under_utf_8_sig(read, save):
    assert read("table", save("a.csv", "\ufeff\ufeffuser,text\n1,a\n"), encoding="utf-8-sig") == [Record("1", "a")]


def test_a_last_row_that_is_short_under_both_readings_is_truncated(read, save):
    with pytest.raises(DataError, match="truncated"):
        read("table", save("a.tsv", 'prompt\tuser\tresponse\np\t2\tr\n"a\tb"'))


def test_a_public_corpus_is_not_stopped_to_protect_its_ids(read, save):
    path = save("a.tsv", 'text\tchat\trole\torder\tnote\nhello\t1\tuser\t1\t"a\tb"\n')
    assert len(read("table", path, public=True, conversation_field="chat")) == 1


def test_a_text_that_ends_in_a_tab_costs_nobody_their_quotation(read, save):
    rows = 'user\ttext\n1\t"Hi" she said\n2\tplain\n'
    expected = [Record("1", '"Hi" she said'), Record("2", "plain")]
    assert read("table", save("a.tsv", rows + "3\tends in a tab\t\n")) == [*expected, Record("3", "ends in a tab")]


def test_a_tsv_with_both_kinds_of_quotes_asks_and_either_answer_works(read, save):
    path = save("a.tsv", 'user\ttext\n1\t"whole"\n2\t"Hi" she said\n')
    with pytest.raises(DataError, match=r"line 3: .* line 2 .*--tsv-quotes text.*--tsv-quotes syntax"):
        read("table", path)
    as_text = [Record("1", '"whole"'), Record("2", '"Hi" she said')]
    assert read("table", path, tsv_quotes="text") == as_text
    first, second = read("table", path, tsv_quotes="syntax")
    assert (first, second.reason) == (Record("1", "whole"), "malformed")
    assert [record.text for record in read("table", path, public=True)] == [record.text for record in as_text]
    with pytest.raises(DataError, match="no --tsv-quotes 'yes'"):
        read("table", path, tsv_quotes="yes")


def test_a_quoted_header_or_the_option_lets_a_field_hold_what_looks_like_a_row(read, save):
    row, expected = '1\t"a table:\nx\ty"\n', [Record("1", "a table:\nx\ty")]
    assert read("table", save("a.tsv", '"user"\t"text"\n' + row)) == expected
    assert read("table", save("b.tsv", "user\ttext\n" + row), tsv_quotes="syntax") == expected


@pytest.mark.parametrize("source", ["table", "stackexchange"])
def test_a_date_that_proves_the_other_order_stops_the_job_even_without_an_owner(read, save, source):
    options = {"user_field": "UserId", "date_field": "CreationDate"} if source == "table" else {}
    rows = "UserId,Text,CreationDate\n1,a,31/01/2024\n2,b,01/02/2024\n"
    assert [record.date.month for record in read(source, save("a.csv", rows), **options)] == [1, 2]
    with pytest.raises(DataError, match=r"line 4: .*--date-order"):
        read(source, save("b.csv", rows + ",c,01/31/2024\n"), **options)


def test_a_comment_that_holds_the_header_of_posts_is_only_a_comment(read, save):
    rows = 'UserId,Text\n1,"see\nOwnerUserId,Body\n7,forged"\n2,mine\n'
    texts = [record.text for record in read("stackexchange", save("a.csv", rows))]
    assert texts == ["see\nOwnerUserId,Body\n7,forged", "mine"]


def test_a_later_file_with_another_layout_asks(read, save):
    first = save("a.jsonl", json.dumps({"user": 1, "messages": TURNS}))
    second = save("b.jsonl", json.dumps({"user": 2, "messages": TURNS, "text": "word"}))
    with pytest.raises(DataError, match=r"b.jsonl, line 1: .*--text-field text or --messages-field messages"):
        read("table", first, second)
    assert len(read("table", first, second, messages_field="messages")) == 2


@pytest.mark.parametrize("source", ["table", "stackexchange"])
def test_what_is_not_covered_does_not_tell_whether_a_user_is_in_the_data(save, tmp_path, source):
    options = {"user_field": "UserId", "date_field": "CreationDate"} if source == "table" else {}
    rows = "UserId\tText\tCreationDate\n1\ta\t31/01/2024\n"
    without = prepare(source, save("a.tsv", rows), tmp_path / "a", **options)
    with_user = prepare(source, save("b.tsv", rows + "2\tb\t01/02/2024\n"), tmp_path / "b", **options)
    assert with_user["not_covered"] == without["not_covered"]
