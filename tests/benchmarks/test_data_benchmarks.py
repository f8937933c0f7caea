"""The benchmarks that prepare data, on a few hundred rows."""

import gzip
import json

import pytest

POSTS = """<posts>
<row Id="1" OwnerUserId="7" Title="Why?" AcceptedAnswerId="2"/>
<row Id="2" OwnerUserId="8" Body="&lt;p&gt;Just &lt;b&gt;so&lt;/b&gt;.&lt;/p&gt;&lt;p&gt;More.&lt;/p&gt;"/>
<row Id="3" OwnerUserId="7" Title="Unanswered?"/>
<row Id="4" Title="Without an owner?" AcceptedAnswerId="2"/>
</posts>"""


def results(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def test_a_conversation_is_an_owned_question_and_the_first_paragraph_of_its_answer(tmp_path, run_script):
    files = {"cooking/Posts.xml": POSTS.encode(), "travel/Posts.xml.gz": gzip.compress(POSTS.encode())}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    assert results(run_script("conversations.py", tmp_path)) == [
        {"user": f"{site}/7", "prompt": "Why?", "response": "Just so."} for site in ("cooking", "travel")
    ]


def test_both_partitioners_write_the_same_groups(run_script):
    (result,) = results(run_script("partitioning.py", "--examples", 200))
    assert result["same_groups"] and 1 < result["users"] <= 20


@pytest.mark.slow
def test_each_layout_of_the_csv_keeps_every_row(run_script):
    runs = results(run_script("large_csv.py", "--rows", 1000))[:4]
    assert [(run["kept"], run["counts_right"]) for run in runs] == [(100, True)] * 2 + [(1000, True)] * 2
    assert runs[3]["examples"] < runs[2]["examples"] == 1000


@pytest.mark.slow
def test_usertune_and_datasketch_remove_just_the_planted_copies(run_script):
    corpus, *runs = results(run_script("decontamination.py", "--documents", 200, "--examples", 50))
    assert corpus["should_stay"] == 194
    assert [(run["kept"], run["wrongly_removed"]) for run in runs] == [(194, 0)] * 4
