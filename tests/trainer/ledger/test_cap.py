"""A ledger's cap and its files: races, kills, damage and refusing storage, on a disk and in a bucket."""

import errno
import json
import random
import shutil
import signal
import subprocess
import sys

import pytest
from upath import UPath

import usertune
from pipelines.dataset import open_dataset
from pipelines.dataset.ledger import log
from pipelines.dataset.ledger.events import LedgerError
from tests import object_store, tiny
from tests.trainer.ledger.spender import RACERS, TRIES, charge, spend
from trainer.ledger.account import Account
from trainer.privacy.charges import Charge


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    if request.param == "disk":
        yield UPath(tmp_path)
    else:
        with object_store.running():
            yield UPath("gs://bucket/team [1]")


def capped(root, epsilon, **options):
    dataset = tiny.write_users(root / "users", tiny.people(3))
    usertune.ledger(root / "ledger", cap_epsilon=epsilon, tie=dataset, **options)
    return dataset


def in_processes(what, dataset):
    command = [sys.executable, "-m", "tests.trainer.ledger.spender", what, str(dataset)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_jobs_that_race_spend_exactly_the_cap(root):
    allowed = in_processes("race", capped(root, 9.5))
    ledger = usertune.ledger(root / "ledger")
    assert max(allowed) <= TRIES and RACERS * TRIES > sum(allowed) == len(ledger["entries"]) == 9
    assert ledger["epsilon"] == pytest.approx(9)


@pytest.mark.slow
def test_a_kill_at_any_line_leaves_a_whole_ledger_and_the_resume_counts_once(root):
    *killed, finished = in_processes("kill", capped(root, 1000))
    assert finished == {"status": 0, "left": 1, "resumed": 1}
    assert {(one["status"], one["resumed"]) for one in killed} == {(-signal.SIGKILL, 1)}
    left = [one["left"] for one in killed]
    assert left == sorted(left) and set(left) == {0, 1}


def test_a_job_that_loses_the_race_decides_again(root, monkeypatch):
    dataset, create = capped(root, 1.5), log._create

    def create_after_a_rival(*arguments):
        monkeypatch.setattr(log, "_create", create)
        spend(dataset, "rival")
        create(*arguments)

    monkeypatch.setattr(log, "_create", create_after_a_rival)
    with pytest.raises(LedgerError, match=r"needs ε = 1, δ = 0, and what is left is ε = 0\.5:"):
        spend(dataset, "loser")
    assert [entry["path"] for entry in usertune.ledger(dataset)["entries"]] == ["/plans/rival"]


def test_a_write_whose_answer_was_lost_counts_once(root, monkeypatch):
    dataset, create = capped(root, 1.5), log._create
    monkeypatch.setattr(log, "_create", lambda *arguments: (create(*arguments), create(*arguments)))
    spend(dataset, "retried")
    assert len(usertune.ledger(dataset)["entries"]) == 1


def edit_epsilon(file):
    file.write_bytes(file.read_bytes().replace(b'"epsilon": 0.9', b'"epsilon": 0.1'))


DAMAGE = {
    "an edited entry": lambda ledger: edit_epsilon(ledger / "000003.json"),
    "a cut entry": lambda ledger: (ledger / "000004.json").write_bytes((ledger / "000004.json").read_bytes()[:200]),
    "an entry that is no object": lambda ledger: (ledger / "000004.json").write_bytes(b"null"),
    "an empty count": lambda ledger: (ledger / "count.json").write_bytes(b""),
    "the first file lost": lambda ledger: ledger.fs.rm_file((ledger / "000001.json").path),
    "the cap lost": lambda ledger: ledger.fs.rm_file((ledger / "000002.json").path),
    "the last entry lost": lambda ledger: ledger.fs.rm_file((ledger / "000004.json").path),
    "an entry replaced": lambda ledger: (ledger / "000004.json").write_bytes((ledger / "000003.json").read_bytes()),
    "all files lost": lambda ledger: [ledger.fs.rm_file(file) for file in ledger.fs.find(ledger.path)],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_stops_the_job(root, damage):
    dataset = capped(root, 100)
    spend(dataset, "a"), spend(dataset, "b")
    DAMAGE[damage](root / "ledger")
    for action in (lambda: spend(dataset, "c"), lambda: usertune.ledger(dataset)):
        with pytest.raises(LedgerError, match=r"is (damaged|missing).*Restore"):
            action()


def test_a_ledger_that_was_made_anew_does_not_pass_for_the_old_one(tmp_path):
    dataset = capped(UPath(tmp_path), 1.5)
    spend(dataset, "a")
    shutil.move(tmp_path / "ledger", tmp_path / "moved")
    usertune.ledger(tmp_path / "ledger", cap_epsilon=1.5)
    with pytest.raises(LedgerError, match=r"has been replaced by another.*--tie"):
        spend(dataset, "b")
    usertune.ledger(tmp_path / "moved", tie=dataset)
    with pytest.raises(LedgerError, match="what is left"):
        spend(dataset, "b")


def test_a_cap_on_the_ledger_beside_a_dataset_is_missed_too(tmp_path):
    dataset = tiny.write_users(tmp_path / "users", tiny.people(3))
    fingerprint = open_dataset(dataset).fingerprint
    (tmp_path / "link").symlink_to(dataset)
    spend(dataset, "a"), spend(tmp_path / "link", "b")
    assert usertune.ledger(tmp_path / "users.ledger", cap_epsilon=5)["epsilon"] == pytest.approx(2)
    assert open_dataset(dataset).fingerprint == fingerprint
    shutil.rmtree(tmp_path / "users.ledger")
    with pytest.raises(LedgerError, match="is missing"):
        spend(dataset, "c")


def test_a_read_only_place_gets_a_warning_unless_someone_asked_for_the_ledger(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    untied, tied = tiny.write_users(tmp_path / "untied", tiny.people(3)), capped(UPath(tmp_path), 5)
    monkeypatch.setattr(log, "_create", refuse)
    spend(untied, "a")
    assert "no ledger can be written beside" in caplog.text and "Read-only" in caplog.text
    with pytest.raises(OSError, match="Read-only"):
        spend(tied, "a")


def test_a_bucket_that_refuses_writes_is_treated_the_same(caplog):
    with object_store.running() as store:
        untied, tied = tiny.write_users("gs://bucket/untied", tiny.people(3)), capped(UPath("gs://bucket"), 5)
        store.refusals["write"] = 403, "Denied"
        spend(untied, "a")
        assert "no ledger can be written beside" in caplog.text
        with pytest.raises(OSError, match="Forbidden"):
            spend(tied, "a")


@pytest.mark.parametrize("seed", range(5))
def test_the_total_is_that_of_a_plain_loop(tmp_path, seed):
    rng, dataset = random.Random(seed), capped(UPath(tmp_path), 10)
    costs, accepted = {name: rng.uniform(0.2, 3) for name in "abcdefghij"}, set()
    for _ in range(20):
        names = rng.sample(sorted(costs), rng.randint(1, 3))
        charges = [*(charge(name, costs[name]) for name in names), charge(f"own{rng.random()}", 0.001)]
        own_so_far = 0.001 * len(usertune.ledger(dataset)["entries"])
        if sum(costs[name] for name in accepted | set(names)) + own_so_far + 0.001 <= 10:
            Account(open_dataset(dataset)).record("plan", "plan.yaml", charges)
            accepted |= set(names)
        else:
            with pytest.raises(LedgerError):
                Account(open_dataset(dataset)).record("plan", "plan.yaml", charges)
    ledger = usertune.ledger(dataset)
    assert ledger["epsilon"] == pytest.approx(sum(costs[name] for name in accepted) + 0.001 * len(ledger["entries"]))
    assert sum(entry["epsilon"] for entry in ledger["entries"]) == pytest.approx(ledger["epsilon"])


def test_what_is_said_to_be_left_can_be_spent(tmp_path):
    dataset = capped(UPath(tmp_path), 1)
    spend(dataset, "a", 0.123456)
    left = usertune.ledger(dataset)["left"]["epsilon"]
    assert left == 0.8765
    spend(dataset, "b", left)


def test_units_that_differ_stop_a_capped_ledger_and_void_the_total_of_another(tmp_path):
    dataset = capped(UPath(tmp_path), 100)
    spend(dataset, "a")
    other = [charge("b", unit="household")]
    with pytest.raises(LedgerError, match="different units"):
        Account(open_dataset(dataset)).record("plan", "plan.yaml", other)
    usertune.ledger(dataset, remove_cap=True)
    Account(open_dataset(dataset)).record("plan", "plan.yaml", other)
    ledger = usertune.ledger(dataset)
    assert (ledger["guarantee"], ledger["epsilon"], len(ledger["entries"])) == (False, None, 2)


def test_a_run_that_starts_from_an_experiment_is_one_too(tmp_path):
    dataset = open_dataset(capped(UPath(tmp_path), 100))
    non_private = Charge(id="n", kind="non_private", unit="person")
    Account(dataset, experiment=True).record("train", "baseline", [non_private])
    with pytest.raises(LedgerError, match="--experiment"):
        Account(dataset).record("train", "child", [non_private, charge("own")])
    Account(dataset, experiment=True).record("train", "private", [charge("private", 2)])
    ledger = usertune.ledger(dataset.path)
    assert [entry["experiment"] for entry in ledger["entries"]] == [True, False]
    assert ledger["guarantee"] and ledger["epsilon"] == pytest.approx(2)
