"""The benchmarks' files, written here in their publishers' layouts."""

import csv
import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError, open_dataset
from pipelines.dataset.manifest import SPLITS
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from pipelines.records.record import Dropped

MNLI_HEADER = "index\tgenre\tsentence1_parse\tsentence2_parse\tsentence1\tsentence2"
# By task: GLUE's header, its row, Hugging Face's columns, and each label as GLUE writes it and as it is stored.
LAYOUTS = {
    "sst2": ("sentence\tlabel", "{0} \t{2}", ["sentence"], {"0": "negative", "1": "positive"}),
    "mnli": (
        MNLI_HEADER + "\tlabel1\tgold_label",
        "7\tslate\t(S)\t(S)\t{0}\t{1}\tneutral\t{2}",
        ["premise", "hypothesis"],
        {name: name for name in ("entailment", "neutral", "contradiction")},
    ),
    "qqp": (
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate",
        "7\t1\t2\t{0}\t{1}\t{2}",
        ["question1", "question2"],
        {"0": "not_duplicate", "1": "duplicate"},
    ),
    "qnli": (
        "index\tquestion\tsentence\tlabel",
        "7\t{0}\t{1}\t{2}",
        ["question", "sentence"],
        {name: name for name in ("entailment", "not_entailment")},
    ),
}
# Read with quoting, the first would lose its quotes, and the others would run together.
FIRSTS = ['"Quoted"', '"Opens', 'closes"']


def table(tripleset, *texts):
    return {"tripleset": tripleset, "annotations": [{"source": "webnlg", "text": text} for text in texts]}


def stored(path):
    dataset = open_dataset(path)
    return {name: dataset.split(name).read_flat(range(dataset.split(name).examples)) for name in SPLITS}


def exchanges(examples):
    assert all([turn.role for turn in example.messages] == ["user", "assistant"] for example in examples)
    return sorted(tuple(turn.content for turn in example.messages) for example in examples)


@pytest.mark.parametrize("task", LAYOUTS)
def test_glue_reads_alike_from_its_own_files_and_from_hugging_faces(read, save, tmp_path, task):
    header, row, columns, labels = LAYOUTS[task]
    lines = [row.format(first, "1.0", label) for first, label in zip(FIRSTS, labels, strict=False)]
    results = read("task", save("glue/dev.tsv.gz", gzip.compress("\n".join([header, *lines]).encode())), task=task)
    pair = {"text_pair": "1.0"} if columns[1:] else None
    assert [(result.text, result.fields, result.label, result.split) for result in results] == [
        (first, pair, label, "validation") for first, label in zip(FIRSTS, labels.values(), strict=False)
    ]

    rows = [dict(zip(columns, [FIRSTS[n], "1.0"], strict=False), label=n, idx=n) for n in range(len(labels))]
    pq.write_table(pa.Table.from_pylist(rows), parquet := tmp_path / "validation-00000-of-00001.parquet")
    assert read("task", parquet, task=task) == results
    assert read("task", save("validation.jsonl", "\n".join(map(json.dumps, rows))), task=task) == results


def test_mnli_keeps_both_dev_sets_and_counts_its_unlabelled_tests(save, tmp_path):
    header, row, _, _ = LAYOUTS["mnli"]
    for name, texts in {"train": "abc", "dev_matched": "ad", "dev_mismatched": "e"}.items():
        save(f"MNLI/{name}.tsv", "\n".join([header, *(row.format(text, "so", "neutral") for text in texts)]))
    for name in ("test_matched", "test_mismatched"):
        save(f"MNLI/{name}.tsv", f"{MNLI_HEADER}\n0\tslate\t(S)\t(S)\tf\tg\n")
    save("MNLI/original/multinli_1.0_train.jsonl", '{"sentence1": "a"}\n')
    result = prepare("task", tmp_path / "MNLI", tmp_path / "out", task="mnli")
    assert [result[key] for key in ("level", "read", "kept", "dropped", "users")] == [
        "example",
        8,
        6,
        {"no_label": 2},
        6,
    ]
    assert {name: sorted(example.text for example in held) for name, held in stored(tmp_path / "out").items()} == {
        "train": ["a", "b", "c"],
        "validation": ["a", "d"],
        "test": ["e"],
    }
    assert rebuild(tmp_path / "out")["identical"]

    save("MNLI/test_matched.tsv", f"{header}\n{row.format('f', 'g', 'neutral')}\n")
    with pytest.raises(DataError, match=r"test_matched\.tsv, line 2: this test file has labels"):
        prepare("task", tmp_path / "MNLI", tmp_path / "mixed", task="mnli")


def test_a_withheld_label_is_counted_and_a_foreign_one_is_malformed(read, save):
    rows = [{"sentence": "a", "label": label} for label in (-1, None, 2, "neutral", "Positive", 0.0)]
    *dropped, named, numbered = read("task", save("test.jsonl", "\n".join(map(json.dumps, rows))), task="SST-2")
    assert [row[:2] for row in dropped] == [("no_label", 0), ("no_label", 0), ("malformed", 3), ("malformed", 4)]
    assert (named.label, numbered.label) == ("positive", "negative")
    [quoted] = read("task", save("dev.tsv", '"sentence"\t"label"\n"a"\t"1"\n'), task="sst2")
    assert "save the file without quoting" in quoted.problem


def test_e2e_gives_an_example_for_each_reference(read, save, tmp_path):
    meaning = '"name[Blue Spice], customer rating[5 out of 5],near[Café, Bar]"'
    save("e2e/testset_w_refs.csv", f'mr,ref\r\n{meaning},"One, ""two""."\r\n{meaning},Three.\r\nname[Cut,Four.\r\n')
    save("e2e/testset.csv", f"MR\n{meaning}\n")
    without, *kept, bad = read("task", tmp_path / "e2e", task="e2e")
    prompt = "name : Blue Spice | customer rating : 5 out of 5 | near : Café, Bar"
    assert exchanges(kept) == [(prompt, 'One, "two".'), (prompt, "Three.")]
    assert (without, bad[:2], {result.split for result in kept}) == (
        Dropped("no_reference"),
        ("malformed", 4),
        {"test"},
    )


def test_dart_accounts_for_every_reference(read, save):
    triples = [["Mars  Hill", "JOINED", 1973], ["[TABLECONTEXT]", "[TITLE]", "A\nlist"]]
    rows = [table(triples, "One.", " ", "Two."), table(triples), table([["a", "b"]], "x", "y"), table([], "z")]
    rows += [{"tripleset": triples, "annotations": ["bare"]}, {"tripleset": triples, "annotations": "bare"}]
    results = read("task", save("dart-v1.1.1-full-train.json", "\n".join(map(json.dumps, rows))), task="dart")
    prompt = "Mars Hill : JOINED : 1973 | [TABLECONTEXT] : [TITLE] : A list"
    assert exchanges([results[0], results[2]]) == [(prompt, "One."), (prompt, "Two.")]
    assert [result[:2] for result in results if isinstance(result, Dropped)] == [
        *[("no_reference", 0)] * 2,
        *[("malformed", line) for line in (3, 3, 4, 5, 6)],
    ]


def test_a_new_split_keeps_the_references_of_a_table_together(save, tmp_path, caplog):
    tables = [[[f"s{n}", "is", "a"], [f"s{n}", "has", "b"]] for n in range(60)]
    rows = [row for triples in tables for row in (table(triples, "One.", "Two."), table(triples[::-1], "Three."))]
    file = save("dev.json", json.dumps(rows, indent=2))
    result = prepare("task", file, tmp_path / "out", task="dart", split_by="user", validation_share=0.3, test_share=0.3)
    subjects = [{prompt.split()[0] for prompt, _ in exchanges(held)} for held in stored(tmp_path / "out").values()]
    assert min(map(len, subjects)) > 5
    assert (sum(map(len, subjects)), result["examples"], result["users"]) == (60, 180, 180)
    assert rebuild(tmp_path / "out")["identical"]
    assert "--split-by user" not in caplog.text
    assert prepare("task", file, tmp_path / "kept", task="dart")["splits"]["validation"]["examples"] == 180
    assert "none of this data is in the split train" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("train.tsv", "", {"task": "cola"}, "no --task 'cola'. Choose one of sst2"),
        ("reviews.tsv", "", {"task": "sst2"}, r"Cannot tell what .*reviews\.tsv holds.* train\.tsv"),
        ("train.tsv", "sentence\tlabel\na\t1\n", {"task": "qqp"}, "no field 'question1'.*Check that --task qqp"),
        ("train.tsv", "index\tsentence\n0\ta\n", {"task": "sst2"}, "no field 'label'"),
        ("test.tsv", "index\tsentence\n0\ta\n", {"task": "sst2"}, "dropped 1 no_label.*text and a label"),
        ("dev.tsv", "question\tsentence\tlabel\nq\ta\tentailment\n", {"task": "sst2"}, "line 2: the label is none"),
        ("dev.json", '[{"tripleset": [["a", "b"', {"task": "dart"}, "line 1: the JSON is invalid or truncated"),
        ("train.tsv", "", {"task": "sst2", "test_from": "2024-01-01"}, "have no dates"),
        ("train.tsv", "", {"task": "sst2", "split_by": "example"}, "Use --split-by user"),
    ],
)
def test_bad_input_is_one_message(save, tmp_path, name, content, options, message):
    with pytest.raises(DataError, match=message):
        prepare("task", save(name, content), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def real_rows(file, **dialect):
    with gzip.open(file, "rt", encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream, **dialect))[1:]


@pytest.mark.slow
def test_the_real_files_hold_what_the_standard_library_reads_in_them(real_data, tmp_path):
    folder = real_data / "tasks"
    counts = {task: prepare("task", folder / task, tmp_path / task, task=task) for task in ("sst2", "e2e", "dart")}
    assert {task: (result["read"], *result["dropped"]) for task, result in counts.items()} == {
        "sst2": (68_221, "duplicate"),
        "e2e": (51_426, "duplicate"),
        "dart": (6_980, "duplicate"),
    }
    for name, held in zip(("train", "dev", "test"), stored(tmp_path / "sst2").values(), strict=True):
        rows = real_rows(folder / f"sst2/{name}.tsv.gz", delimiter="\t", quoting=csv.QUOTE_NONE)
        expected = {(text.strip(), ["negative", "positive"][int(label)]) for text, label in rows}
        assert sorted((example.text, example.label) for example in held) == sorted(expected)
    for name, held in zip(("trainset", "devset", "testset_w_refs"), stored(tmp_path / "e2e").values(), strict=True):
        expected = {
            (meaning.replace("], ", " | ").replace("[", " : ").rstrip("]"), re.sub("\r\n?", "\n", reference).strip())
            for meaning, reference in real_rows(folder / f"e2e/{name}.csv.gz")
        }
        assert exchanges(held) == sorted(expected)
    expected = {
        (" ".join(" | ".join(map(" : ".join, row["tripleset"])).split()), annotation["text"].strip())
        for row in json.loads(gzip.decompress((folder / "dart/dev.json.gz").read_bytes()))
        for annotation in row["annotations"]
    }
    assert exchanges(stored(tmp_path / "dart")["validation"]) == sorted(expected)
