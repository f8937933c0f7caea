import json
import subprocess
import sys

import pytest

from usertune.cli import main

CSV = "Who,Said\n" + "".join(f"{n % 30},hello number {n}\n" for n in range(200))
FIELDS = ["--user-field", "who", "--text-field", "said"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(CSV)


@pytest.fixture
def usertune(capsys):
    def run(*argv):
        return main(argv), *capsys.readouterr()

    return run


def test_prepare_and_inspect_print_the_same_json(usertune):
    code, out, err = usertune(
        "prepare",
        "table",
        "a.csv",
        *FIELDS,
        "--test-share=0.3",
        "--out",
        "data",
        "--json",
        "--",
        "--runner=DirectRunner",
    )
    result = json.loads(out)
    assert (code, err, result["level"]) == (0, "", "user")
    assert [result[key] for key in ("read", "kept", "dropped", "examples", "users")] == [200, 200, {}, 200, 30]
    assert sum(split["users"] for split in result["splits"].values()) == 30
    assert usertune("inspect", "data", "--json") == (0, out, "")


def test_inspect_shows_counts_reasons_places_and_spread_as_plain_text(usertune, tmp_path):
    (tmp_path / "a\x1b[2J.csv").write_text(CSV + "NULL,nobody's\n1,too,wide\n")
    usertune("prepare", "table", "a\x1b[2J.csv", *FIELDS, "--unit", "customer", "--out", "data")
    code, out, _ = usertune("inspect", "data")
    words = " ".join(out.split())
    assert code == 0
    assert "one user is one customer read 202 kept 200 dropped: malformed 1 dropped: no_owner 1" in words
    assert "min 6, median 7" in words
    assert r"a\x1b[2J.csv, line 203: 3 fields" in out
    assert "\x1b" not in out


def test_example_level_data_is_labelled_so_in_text_and_in_json(usertune):
    _, out, _ = usertune("prepare", "table", "a.csv", "--example-level", "--text-field", "said", "--out", "data")
    assert "example-level data: it has no users" in out.splitlines()[0]
    assert "per user" not in out
    result = json.loads(usertune("inspect", "data", "--json")[1])
    assert [result[key] for key in ("level", "unit", "public", "examples")] == ["example", "one example", False, 200]


def test_vocab_takes_a_public_corpus(usertune, tmp_path):
    _, out, _ = usertune("prepare", "table", "a.csv", "--public", "--text-field", "said", "--out", "public")
    assert "a public corpus" in out
    assert json.loads(usertune("inspect", "public", "--json")[1])["level"] is None
    code, out, _ = usertune("vocab", "public", "--size", "155", "--out", "vocab")
    assert (code, len((tmp_path / "vocab" / "vocab.txt").read_text().splitlines())) == (0, 155)
    assert "155 tokens" in out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["prepare", "table", "a.csv", "--out", "data"], "Fields found: 'Who', 'Said'"),
        (["prepare", "table", "a.csv", *FIELDS, "--out", "."], "holds something else"),
        (["prepare", "table", "a.csv", *FIELDS, "--out", "a.csv"], "is a file"),
        (["prepare", "table", "a.csv", *FIELDS, "--out", "a.csv/data"], "Cannot write"),
        (["prepare", "table", "a.csv", *FIELDS, "--out", "data", "--", "--typo"], "no option --typo"),
        (["prepare", "tabel", "a.csv", "--out", "data"], "table, stackexchange"),
        (["prepare", "stackexchange", ".", "--out", "data"], "use the source table"),
        (["prepare", "stackexchange", ".", "--public", "--out", "data"], "--public does not apply"),
        (["prepare", "table", "a.csv", "--text-field", "said", "--out", "data"], "no users, --example-level"),
        (["prepare", "task", ".", "--out", "data"], "needs --task. Choose one of sst2, mnli"),
        (["inspect", "."], "unfinished"),
        (["vocab", "absent", "--out", "vocab"], "no dataset"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(usertune, tmp_path, argv, message):
    code, out, err = usertune(*argv)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.csv", CSV)]


def test_inspect_refuses_an_altered_dataset(usertune, tmp_path):
    usertune("prepare", "table", "a.csv", *FIELDS, "--out", "data")
    shard = tmp_path / "data" / "train.tfrecord-00000-of-00001"
    shard.write_bytes(shard.read_bytes().replace(b"hello", b"jello", 1))
    code, _, err = usertune("inspect", "data")
    assert code == 2
    assert f"{shard.name} does not match its hash" in err


def test_an_error_inside_a_worker_is_one_line_and_the_job_needs_no_tensorflow(tmp_path):
    (tmp_path / "b.csv").write_text(CSV + '7,"cut off')
    script = "import sys; sys.modules['tensorflow'] = None; from usertune.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "prepare", "table", "a.csv", "b.csv", *FIELDS, "--out", "data"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "b.csv, line 202: the file is truncated" in done.stderr
    assert not (tmp_path / "data").exists()


def test_an_install_without_the_gcp_extra_prepares_without_a_warning():
    program = "import sys; sys.modules['apitools'] = None; from usertune.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "prepare", "table", "a.csv", *FIELDS, "--out", "data"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "WARNING" not in done.stderr


def test_a_file_name_in_an_error_cannot_steer_the_terminal(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "data\x1b[2J")]) == 2
    assert "data\\x1b[2J" in capsys.readouterr().err
