import csv
import gzip
import io
import json
import random
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record

CLEAN = 'user,text,note\n17,"Two\nlines, ""quoted""",a\n5,café,\n'
EXPECTED = [Record("17", 'Two\nlines, "quoted"'), Record("5", "café")]
SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": 'user;text;note\n17;"Two\nlines, ""quoted""";a\n5;café;\n',
    "sep line": 'sep=|\nuser|text|note\n17|"Two\nlines, ""quoted"""|a\n5|café|\n',
    "tabs": 'user\ttext\tnote\n17\t"Two\nlines, ""quoted"""\ta\n5\tcafé\t\n',
    "header spelling": CLEAN.replace("user,text", " User , TEXT"),
    "title": 'Export of "chats", March\n,,\n\n' + CLEAN,
    "blank rows": CLEAN.replace("a\n5", "a\n\n,,\n  \n5") + "\n\n",
    "space after comma": CLEAN.replace('17,"', '17, "'),
    "id spellings": CLEAN.replace("17", "17.0").replace("\n5", '\n" 05"'),
    "empty columns": 'user,text,note,,\n17,"Two\nlines, ""quoted""",a,,\n5,café,\n',
    "repeated columns": 'user,text,user,x,x\n17,"Two\nlines, ""quoted""",17.0,a,b\n,café,5,c,d\n',
    "joined files": CLEAN.replace("a\n5", "a\n\ufeffuser,text,note\n5"),
}


def parquet(table):
    sink = io.BytesIO()
    pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), sink)
    return sink.getvalue()


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(read, save, way):
    assert read("table", save("rows.csv", SAVED[way])) == EXPECTED


@pytest.mark.parametrize("seed", range(5))
def test_every_format_gives_the_rows_that_were_written(read, save, seed):
    rng = random.Random(seed)
    bits = ["word", " ", ",", ";", "\t", "\n", '"', "'", "\\", "é", "🙂", "\u2028", "{", "=1+1"]
    rows = [(rng.randrange(10**18), f"<{''.join(rng.choices(bits, k=12))}>") for _ in range(50)]
    # In a TSV, a tab after a line break could start another row, and is refused.
    rows = [(user, re.sub(r"(?s)\n.*", lambda rest: rest[0].replace("\t", " "), text)) for user, text in rows]
    files = {
        "a.jsonl": "".join(json.dumps({"text": t, "user": u}, ensure_ascii=False) + "\n" for u, t in rows),
        "a.json": json.dumps([{"user": u, "text": t} for u, t in rows], indent=rng.choice([None, 2])),
        "a.parquet": parquet({"user": [u for u, _ in rows], "text": [t for _, t in rows]}),
    }
    for name, delimiter in [("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")]:
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("user", "text"), *rows])
        files[name] = text.getvalue()
    for name, content in files.items():
        plain = save(name, content)
        zipped = save(name.upper() + ".GZ", gzip.compress(plain.read_bytes()))
        assert read("table", plain) == read("table", zipped) == [Record(str(u), t) for u, t in rows], name


def test_a_tsv_without_quoting_keeps_its_quotes_and_its_rows_apart(read, save):
    path = save("a.tsv", 'user\ttext\n1\t"Hi" she said\n2\t"open\n3\t5" nails\n')
    assert read("table", path) == [Record("1", '"Hi" she said'), Record("2", '"open'), Record("3", '5" nails')]


def test_a_very_long_field_is_kept_whole(read, save):
    text = "a line\n" * 100_000 + "end"
    assert read("table", save("a.csv", f'user,text\n1,"{text}"\n')) == [Record("1", text)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_read_when_named_and_explained_when_not(read, save, encoding):
    path = save("a.csv", CLEAN.encode(encoding))
    assert read("table", path, encoding=encoding) == EXPECTED
    try:
        complaint = read("table", path)[1].problem
    except DataError as error:
        complaint = str(error)
    assert "--encoding" in complaint


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([17, None]),
        pa.array([17.0, float("nan")]),
        pa.array([Decimal("17.00"), None]),
        pa.array([b"17", None]),
        pa.array(["17", "NULL"]).dictionary_encode(),
    ],
)
def test_parquet_ids_of_any_type_match_those_in_text_files(read, save, ids):
    path = save("a.parquet", parquet({"User": ids, "text": ["hi", "there"]}))
    assert read("table", path) == [Record("17", "hi"), Dropped("no_owner")]


def test_a_databases_row_number_is_never_taken_for_the_users_id(read, save):
    rows = [{"_id": "row1", "id": 7, "text": "a"}, {"_id": "row2", "text": "b"}]
    files = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.csv": "_id,ID,text\nrow1,7,a\nrow2,,b\n"}
    for name, content in (files | {"a.parquet": parquet(pa.Table.from_pylist(rows))}).items():
        assert read("table", save(name, content), user_field="id") == [Record("7", "a"), Dropped("no_owner")]
    for name, content in {"b.jsonl": json.dumps(rows[1]), "b.csv": "_id,text\nrow2,b\n"}.items():
        with pytest.raises(DataError, match="no field 'id'"):
            read("table", save(name, content), user_field="id")


def test_a_row_without_the_field_does_not_fall_back_on_a_similar_one(read, save):
    first = '{"id": 7, "ID": "row1", "text": "a"}\n'
    with pytest.raises(DataError, match=r"line 2: cannot tell whether 'ID'.*--user-field"):
        read("table", save("a.jsonl", first + '{"ID": "row2", "text": "b"}\n'), user_field="id")
    path = save("b.jsonl", first + '{"id": null, "ID": "row2", "text": "b"}\n')
    assert read("table", path, user_field="id") == [Record("7", "a"), Dropped("no_owner")]


def test_a_dotted_name_reaches_into_objects(read, save):
    row = {"author": {"id": 7, "name": "Ann"}, "text": "hi"}
    for path in [save("a.jsonl", json.dumps(row)), save("a.parquet", parquet(pa.Table.from_pylist([row])))]:
        assert read("table", path, user_field="author.id") == [Record("7", "hi")]


def test_each_bad_json_line_is_dropped_with_its_reason_and_place(read, save):
    lines = [
        '{"user": 1, "text": "fine"}',
        "",
        '{"user": 1, "text": "cut',
        "17",
        '{"user": [1], "text": "x"}',
        '{"user": true, "text": "x"}',
        '{"user": 1, "text": "\\ud83d"}',
        '{"user": null, "text": "x"}',
        '{"text": "x"}',
        '{"user": 1, "text": " "}',
    ]
    results = read("table", save("a.jsonl", "\n".join(lines)))
    assert results[0] == Record("1", "fine")
    assert [(result.reason, result.line) for result in results[1:6]] == [("malformed", n) for n in range(3, 8)]
    assert [result.reason for result in results[6:]] == ["no_owner", "no_owner", "empty"]


def test_a_slipped_csv_row_is_dropped_not_given_to_an_invented_user(read, save):
    path = save("a.csv", 'user,text,day\n1,"a\nb",mon\n2,broken\nacross lines,tue\n3,a, comma,wed\n4,"a"b,thu\n')
    first, *rest = read("table", path)
    assert first == Record("1", "a\nb")
    assert [(result.reason, result.line) for result in rest] == [("malformed", n) for n in range(4, 8)]


MANY = "user,text\n" + "".join(f"{n},text number {n}\n" for n in range(5000))
REFUSED = {
    "missing.csv": ("Report\nauthor;text;day\n1;hi;mon\n", "no field 'user'.*'author', 'text', 'day'.*--user-field"),
    "missing.jsonl": ('{"user": 1, "body": {"a": "x"}}\n', "no field 'text'.*'user', 'body.a'.*--text-field"),
    "missing.parquet": (parquet({"id": [1], "text": ["x"]}), "no field 'user'.*'id', 'text'"),
    "cut-in-quote.csv": ('user,text\n1,a\n2,"b\nc', "line 3: the file is truncated"),
    "cut-in-row.csv": ("user,text,day\n1,a,mon\n2,b", "line 3: the file is truncated"),
    "cut.jsonl": ('{"user": 1, "text": "a"}\n{"user": 2, "te', "line 2: the file is truncated"),
    "commented.json": ('// exported today\n[\n{"user": 1, "text": "a"}\n]', "line 1: not JSON. Remove any comment"),
    "cut.csv.gz": (gzip.compress(MANY.encode())[:-2000], r"line \d{4}: the file is truncated"),
    "cut.parquet": (parquet({"user": [1], "text": ["x"]})[:-20], "truncated"),
    "plain.csv.gz": (CLEAN, "not valid gzip"),
    "open-quote.csv": ('user,text\n1,"oops\n2,mine\n3,"fine"\n', "line 2: a quote opens"),
    "either-way.tsv": ('user\ttext\n1\t"open\n2\tshut"\n', "line 2: .*both readings"),
    "ragged.tsv": ('user\ttext\n1\t"open\n2\tsecret\n3\t5"\n4\ta\tb\n', "line 2: .*both readings"),
    "ragged-within.tsv": ('user\ttext\n1\t"open\n2\tsecret\n4\ta\tb\n3\t5"\n', "line 2: .*both readings"),
    "ragged-start.tsv": ('user\ttext\tday\n1\t"open\n2\tsecret\tmon\n3\t5"\tmon\n', "line 2: .*both readings"),
    "one-text.jsonl": (
        '{"user": 1, "messages": [{"role": "user", "content": "hi"}]}\n{"user": 2, "text": "hi"}\n',
        "line 1: .*--messages-field messages or --text-field text",
    ),
    "two-owners.csv": ("user,text,user\n1,a,2\n", "line 2: 2 fields are named 'user'"),
    "two-owners.jsonl": ('{"user": 1, "text": "a", "user": 2}\n', "line 1: 2 fields are named 'user'"),
    "reordered.csv": ("user,text\n1,a\ntext,user\nb,2\n", "line 3: a second header"),
    "rounded.csv": ("user,text\n1.23457E+17,a\n", "line 2: .*lost digits"),
    "rounded.parquet": (parquet({"user": [1234567890123456789.0], "text": ["x"]}), "lost digits"),
    "cut-array.json": ('[\n{"user": 1, "text": "a"},\n', "line 3: the file is truncated"),
    "broken-array.json": ('[\n{"user": 1,\n"text" "a"}\n]', "line 3: the JSON is invalid"),
    "deep-array.json": ('[{"x": ' + "[" * 100_000, "line 1: .*100 levels"),
    "six-digits.csv": ("user,text\n1234567,a\n1.23457e+06,b\n", "line 3: .*lost digits"),
    "single.parquet": (parquet({"user": pa.array([2**24 + 1.0], pa.float32()), "text": ["x"]}), "lost digits"),
    "respelled.jsonl": ('{"user": 1, "text": "a"}\n{"us_er": 2, "text": "b"}\n', "line 2: cannot tell whether"),
    "deep.jsonl": ('{"user": 1, "text": "a", "x": ' + "[" * 100 + "]" * 100 + "}\n", "line 1: .*100 levels"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000 + "\n", "line 1: .*100 levels"),
    "sheet.xls": ("PK", "Cannot tell what"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_a_message_that_names_it_and_the_cause(read, save, name):
    content, message = REFUSED[name]
    with pytest.raises(DataError, match=message) as raised:
        read("table", save(name, content))
    assert name in str(raised.value)


@pytest.mark.parametrize("unit", ["x" * 1024, "x" * 1023 + "\n"], ids=["one line", "many lines"])
def test_a_record_over_the_limit_is_refused(read, save, unit):
    path = save("a.csv", f'user,text\n1,a\n2,"{unit * (MAX_RECORD_SIZE // 1024)}"\n')
    with pytest.raises(DataError, match=r"line 3: .*32 MiB"):
        read("table", path)


def test_inputs_are_files_folders_or_globs_and_each_file_is_read_once(read, save, tmp_path):
    first = save("in/a [1].jsonl", [("a", "x")])
    save("in/deep/b.jsonl", [("b", "x")])
    save("in/._a.jsonl", b"\0\5")
    save("in/README.md", "notes")
    (tmp_path / "link.jsonl").symlink_to(first)
    both = [Record("a", "x"), Record("b", "x")]
    assert read("table", tmp_path / "in") == both
    assert read("table", f"{tmp_path}/in/**/*.jsonl") == both
    assert read("table", first, tmp_path / "in", tmp_path / "link.jsonl") == both
    for absent, message in [("in/*.csv", "Found nothing"), ("nowhere.csv", "does not exist")]:
        with pytest.raises(DataError, match=message):
            read("table", first, tmp_path / absent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public": True, "user_field": "user"}, "has no users"),
        ({"user_field": "Text"}, "same field"),
        ({"user_field": ""}, "need the name"),
        ({"unit": " "}, "--unit is empty"),
        ({"encoding": "klingon"}, "no --encoding"),
        ({"site": "ai"}, "--site does not apply"),
    ],
)
def test_options_that_cannot_work_are_refused(read, save, options, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.csv", CLEAN), **options)


def test_indented_lines_in_a_quoted_tsv_field_are_not_taken_for_rows(read, save):
    path = save("a.tsv", 'user\ttext\n1\t"if x:\n\ty\nend"\n')
    assert read("table", path) == [Record("1", "if x:\n\ty\nend")]
    assert read("table", save("b.tsv", 'text\tuser\n"two\nlines"\t1\n')) == [Record("1", "two\nlines")]


def test_a_pattern_works_in_a_folder_with_brackets(read, save, tmp_path, monkeypatch):
    monkeypatch.chdir(save("proj [old]/a.csv", CLEAN).parent)
    assert read("table", "*.csv") == EXPECTED
