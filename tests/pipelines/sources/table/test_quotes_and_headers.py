"""A quote, a tab or a header-like row in a CSV or TSV never gives one user's text to another."""

import csv
import io
import itertools

import pytest

from pipelines.dataset import DataError
from pipelines.records.record import MAX_RECORD_SIZE, Record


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


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "Export\n17,lost\nuser,text\n5,kept\n", {}),
        ("a.csv", '\n17;"two\nlines";\n\nuser;text;note\n5;kept;\n', {}),
        ("a.tsv", 'Export\n17\t"open\nuser\ttext\n5\tkept\n', {"tsv_quotes": "text"}),
        ("a.csv", "Export\n1,lost\nid,text\n2,kept\n", {"example_level": True}),
    ],
)
def test_a_record_above_the_header_is_not_taken_for_a_title(read, save, name, content, options):
    with pytest.raises(DataError, match=r"line 2: a row lies above the header. Move the header"):
        read("table", save(name, content), **options)


@pytest.mark.parametrize("title", ["Chats", "Chats,,", "Chats, March", "Exported,,today", "a,b,c,d", '"A, b",,'])
def test_a_title_is_still_passed_over(read, save, title):
    assert read("table", save("a.csv", f"{title}\nuser,text,note\n5,kept,\n")) == [Record("5", "kept")]
