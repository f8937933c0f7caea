import json
import shutil

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import read_manifest, write_manifest
from pipelines.dataset.writer import write_corpus
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from usertune.cli import main

TURNS = "chat;at;who;id;said;topic\n" + "".join(
    f"{n // 2};0{1 + n % 9}/02/2024;{['Patient', 'Doctor'][n % 2]};{n // 4};café {n};t{n // 2}\n" for n in range(40)
)
OPTIONS = {"conversation_field": "chat", "role_field": "who", "user_field": "id", "text_field": "said"}
OPTIONS |= {"date_field": "at", "date_order": "day-first", "label_field": "topic", "keep_field": "chat"}
OPTIONS |= {"customer_role": "patient", "encoding": "cp1252", "unit": "patient", "test_from": "2024-02-07"}


@pytest.fixture
def made(save, tmp_path):
    path, erasures = save("in/day=1/a.csv", TURNS.encode("cp1252")), save("in/erase.txt", "3\n")
    return prepare("table", path, tmp_path / "data", exclude_users=erasures, **OPTIONS)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_repeats_every_setting_and_changes_nothing(made, tmp_path, capsys):
    before = files(tmp_path / "data")
    assert main(["rebuild", str(tmp_path / "data"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == made | {"identical": True}
    assert files(tmp_path / "data") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "data.ledger", "in"]


def test_a_manifest_alone_rebuilds_the_same_bytes_from_moved_inputs(made, tmp_path):
    (tmp_path / "in").rename(tmp_path / "elsewhere")
    (tmp_path / "recipe").mkdir()
    shutil.copy(tmp_path / "data" / "manifest.json", tmp_path / "recipe")
    with pytest.raises(DataError, match=r"a.csv is not there.*--moved"):
        rebuild(tmp_path / "recipe")
    rebuild(tmp_path / "recipe", tmp_path / "again", moved=f"{tmp_path}/in={tmp_path}/elsewhere")
    assert files(tmp_path / "again") | {"manifest.json": ""} == files(tmp_path / "data") | {"manifest.json": ""}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in/day=1/a.csv", TURNS.replace("café 7", "cafe 7"), "differs.*counts agree"),
        ("in/erase.txt", "3\n4\n", "differs.*8 dropped as excluded_user instead of 4"),
        ("data/train.index-00000-of-00001", "damaged", "train.index.*altered"),
    ],
    ids=["input", "erasures", "dataset"],
)
def test_any_change_is_reported(made, save, tmp_path, name, content, message):
    save(name, content.encode("cp1252"))
    with pytest.raises(DataError, match=message):
        rebuild(tmp_path / "data")


def test_a_public_corpus_in_pieces_rebuilds(save, tmp_path):
    made = prepare("table", save("a.jsonl", [("", "word " * 50)]), tmp_path / "data", public=True, piece_chars=40)
    assert rebuild(tmp_path / "data")["fingerprint"] == made["fingerprint"]
    with pytest.raises(DataError, match="OLD=NEW"):
        rebuild(tmp_path / "data", moved="elsewhere")


def test_an_out_that_is_taken_gets_a_remedy_that_rebuild_has(made, tmp_path):
    write_corpus(tmp_path / "other", {"train": ["hi"]})
    with pytest.raises(DataError, match=r"other already holds a dataset.*Choose another --out\.$"):
        rebuild(tmp_path / "data", tmp_path / "other")


def test_a_dataset_that_no_job_made_is_refused(tmp_path):
    write_corpus(tmp_path / "data", {"train": ["hi"]})
    with pytest.raises(DataError, match="no job to run"):
        rebuild(tmp_path / "data")


def test_a_corrected_reader_is_named_as_the_cause_only_where_it_can_be(save, tmp_path):
    mail = "From: ann@example.com\n\nPaid.\n\nOn 4 Mar 2024 18:03 Una <una@example.net> {}\n\nI am overdrawn."
    data = UPath(tmp_path / "data")
    prepare("email", save("1.eml", mail.format("said.")), data)  # keeps Una's line, as the earlier reader did
    save("1.eml", mail.format("wrote"))
    with pytest.raises(DataError, match="an input was edited") as by_this_version:
        rebuild(data)
    write_manifest(data, read_manifest(data).model_copy(update={"readers_version": 3}))
    with pytest.raises(DataError, match=r"differs.*reader has been corrected.*quoted and forwarded"):
        rebuild(data)
    save("1.eml", mail.format("wrote:"))
    with pytest.raises(DataError, match="bytes of input") as from_another_input:
        rebuild(data)
    assert "been corrected" not in f"{by_this_version.value} {from_another_input.value}"


def test_a_corrected_reader_that_now_refuses_the_input_says_so(save, tmp_path):
    data = UPath(tmp_path / "data")
    prepare("table", save("a.csv", "user,text\nann,hi\n"), data)
    write_manifest(data, read_manifest(data).model_copy(update={"readers_version": 3}))
    save("a.csv", "user,body\nann,hi\n")
    with pytest.raises(DataError, match=r"no field 'text'.*reader has been corrected"):
        rebuild(data)


def as_by_the_first_readers(data, **settings):
    manifest = read_manifest(data)
    job = manifest.job.model_copy(update={"settings": manifest.job.settings | settings})
    write_manifest(data, manifest.model_copy(update={"readers_version": 1, "job": job}))


def test_chats_of_only_unknown_roles_get_the_cause_and_a_remedy_that_works(save, tmp_path):
    turns = [{"role": "Patient", "content": "It hurts."}, {"role": "Doctor", "content": "Where?"}]
    chats, data = save("a.jsonl", json.dumps({"user": 1, "messages": turns})), UPath(tmp_path / "data")
    prepare("table", chats, data, customer_role="Patient")
    as_by_the_first_readers(data, customer_role=[])
    with pytest.raises(DataError, match=r"--customer-role and --agent-role.*been corrected.*--overwrite") as refusal:
        rebuild(data)
    assert "compare the fingerprints" not in str(refusal.value)
    again = prepare("table", chats, data, customer_role="Patient", agent_role="Doctor", overwrite=True)
    assert again["roles"] == {"user": 1, "assistant": 1}


def test_only_a_refusal_that_an_option_settles_is_put_down_to_a_guess(save, tmp_path):
    data = UPath(tmp_path / "data")
    prepare("table", save("a.tsv", "user\ttext\n1\t_one_\n2\t_Hi_ I said\n"), data)
    as_by_the_first_readers(data)
    save("a.tsv", 'user\ttext\n1\t"one"\n2\t"Hi" I said\n')
    with pytest.raises(DataError, match=r"--tsv-quotes.*may have guessed"):
        rebuild(data)
    save("a.tsv", "1\t_one_\nuser\ttext\n2\t_Hi_ I said\n")
    with pytest.raises(DataError, match=r"above the header.*been corrected.*rows that it lost"):
        rebuild(data)
