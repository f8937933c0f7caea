"""Jobs that spend on a dataset's ledger, each a process that may race with others or be killed at a chosen line.

`python -m tests.trainer.ledger.spender race|kill DATASET` prints what became of them, as JSON.
"""

import itertools
import json
import os
import signal
import sys

import usertune
from accounting import Query, epsilon_of_queries
from pipelines.dataset import open_dataset
from pipelines.dataset.ledger import log
from pipelines.dataset.ledger.events import LedgerError
from trainer.ledger import account
from trainer.privacy.charges import Charge

RACERS, TRIES = 6, 4


def charge(name, epsilon=1.0, unit="person", **fields):
    queries = (Query.with_cost("users", epsilon),)
    cost = epsilon_of_queries(queries)
    return Charge(id=name, kind="planning", unit=unit, queries=queries, epsilon=cost, delta=0, **fields)


def spend(dataset, name, epsilon=1.0):
    account.Account(open_dataset(dataset)).record("plan", f"/plans/{name}", [charge(name, epsilon)])


def in_a_child(work):
    """Starts a process whose exit status is what `work` returns, or 100 if it raises."""
    if pid := os.fork():
        return pid
    status = 100
    try:
        status = work()
    finally:
        os._exit(status)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def race(dataset):
    """Returns how many spends each of several jobs, which start at the same moment, was allowed."""
    gate, opener = os.pipe()

    def spend_what_is_allowed(racer):
        os.close(opener)
        open_dataset(dataset)
        os.read(gate, 1)
        allowed = 0
        for attempt in range(TRIES):
            try:
                spend(dataset, f"{racer}-{attempt}")
                allowed += 1
            except LedgerError as error:
                assert "what is left" in str(error)
        return allowed

    pids = [in_a_child(lambda racer=racer: spend_what_is_allowed(racer)) for racer in range(RACERS)]
    os.close(opener)
    return [status_of(pid) for pid in pids]


def kill(dataset):
    """Kills one job at each line that it runs to store its entry, and returns the entries that each left behind."""

    def spend_and_die(name, at):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename != log.__file__:
                return None
            is_writing = frame.f_code.co_name in ("_write_next", "_create", "_replace", "_written_beside")
            if event == "line" and is_writing and next(lines) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        spend(dataset, name)
        return 0

    def count_entries():
        return len(usertune.ledger(dataset)["entries"])

    outcomes = []
    while not outcomes or outcomes[-1]["status"] == -signal.SIGKILL:
        line = len(outcomes)
        before = status_of(in_a_child(count_entries))
        status = status_of(in_a_child(lambda line=line: spend_and_die(str(line), line)))
        after_kill = status_of(in_a_child(count_entries))
        after_resume = status_of(in_a_child(lambda line=line: spend(dataset, str(line)) or count_entries()))
        outcomes.append({"status": status, "left": after_kill - before, "resumed": after_resume - before})
    return outcomes


if __name__ == "__main__":
    import usertune.ledgers.workflow  # Once, and not in each child.

    if sys.argv[2].startswith("gs://"):
        import gcsfs  # noqa: F401
    print(json.dumps({"race": race, "kill": kill}[sys.argv[1]](sys.argv[2])))
