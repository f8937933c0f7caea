"""A staged job says how far each of its steps has got, and how long that will still take."""

import logging
import time

import pytest
from upath import UPath

import usertune
from pipelines.partitioning import blocks, partition
from pipelines.runners import progress, staging
from pipelines.runners.progress import Reporter, StepCounter, doing_piece
from tests.pipelines.runners import jobs

READING = ["Unpacking and scanning the input", "Reading the input"]
WRITING = ["Distributing the records", "Writing the shards"]
STEPS = {
    "table": [*READING, *WRITING],
    "turns": [*READING, "Putting the records together", *WRITING],
    "decontaminate": [
        *READING,
        "Distributing the records",
        "Hashing the examples of --against",
        *6 * ["Filtering"],
        *WRITING,
    ],
}


@pytest.fixture(autouse=True)
def staged_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(staging, "MIN_STAGED_BYTES", 0)
    caplog.set_level(logging.INFO, "usertune")


def test_progress_gives_the_share_done_and_the_time_left(tmp_path, caplog):
    step = StepCounter(tmp_path, "Reading the input")
    reporter = Reporter([step, StepCounter(tmp_path / "not begun", "Writing the shards")])
    for _ in range(10):
        step.add_waiting()
    for now in (0, 60):
        step.add_done()
        reporter.report(now)
    assert caplog.messages == [
        "Reading the input (step 1 of 2): 10%",
        "Reading the input (step 1 of 2): 20%, about 8 min left in this step",
    ]


def test_a_step_is_timed_from_its_beginning_and_reported_until_its_end(tmp_path, caplog):
    step = StepCounter(tmp_path, "Reading")
    reporter = Reporter([step])
    step.add_waiting(4)
    reporter.note_beginnings(0)
    reporter.report(0)
    with doing_piece(step):
        reporter.note_beginnings(600)
        reporter.report(630)
    reporter.report(720)
    step.add_done(3)
    reporter.report(1080)
    assert caplog.messages == [
        "Reading (step 1 of 1): 0%",
        "Reading (step 1 of 1): 25%, about 6 min left in this step",
    ]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "table" else pytest.mark.slow) for name in STEPS]
)
def test_each_step_knows_its_size_when_it_begins_and_counts_up_to_it(tmp_path, monkeypatch, name):
    counts = {}
    add_done = StepCounter.add_done

    def add_and_note(step, *pieces):
        add_done(step, *pieces)
        counts.setdefault(step, []).append(step.counts())

    monkeypatch.setattr(StepCounter, "add_done", add_and_note)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)
    jobs.run(name, UPath(tmp_path))
    in_order = sorted(counts, key=lambda step: int(step.folder.name))
    assert [step.title for step in in_order] == STEPS[name]
    for step, (first, *_, last) in counts.items():
        total = first[1]
        assert (first, last) == ((0, total), (total, total)), step.title


def test_a_job_logs_the_time_left_while_it_routes_its_blocks(tmp_path, monkeypatch, caplog):
    def is_logged():
        return any("Distributing the records (step 3 of 4)" in line and "min left" in line for line in caplog.messages)

    def unpack_slowly(block):
        if not is_logged():
            time.sleep(0.1)
        return blocks.unpack(block)

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0.03)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1)
    monkeypatch.setattr(partition, "unpack", unpack_slowly)
    table = tmp_path / "rows.csv"
    table.write_text("user,text\n" + "".join(f"{number},some words\n" for number in range(100)))
    usertune.prepare("table", table, tmp_path / "out")
    assert is_logged()
