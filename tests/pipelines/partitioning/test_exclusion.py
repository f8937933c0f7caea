import logging

import pytest

from pipelines.dataset import DataError
from pipelines.prepare import prepare
from tests.pipelines.sources.stackexchange.dumps import dump

LEAVING = ["17", "ann@example.com", "bob@example.com", "cy@example.com", "Yılmaz", "1234567"]
STAYING = [(user, f"text {n}") for user in ["1", "234", "170", "ann@example.org"] for n in range(2)]
LIST = "\ufeffuser id\r\n17.0\r\n\r\nAnn@Example.com (Ann Lee)\r\n"
LIST += 'BOB@example.com; Cy <cy@example.com>\r\nYILMAZ,,\r\n"1,234,567"'


def test_the_dataset_is_the_one_made_without_those_users_and_keeps_no_trace_of_them(save, tmp_path):
    path = save("all.jsonl", STAYING + [(user, "secret") for user in LEAVING])
    result = prepare("table", path, tmp_path / "out", exclude_users=save("erase.txt", LIST))
    assert result["fingerprint"] == prepare("table", save("rest.jsonl", STAYING), tmp_path / "rest")["fingerprint"]
    assert (result["read"], result["dropped"]) == (14, {"excluded_user": 6})
    assert "example.com" not in (tmp_path / "out" / "manifest.json").read_text()


def test_a_customers_conversation_goes_with_the_agents_turns(save, tmp_path):
    path = save("a.csv", "chat,order,role,user,text\na,1,user,1,hi\na,2,agent,9,hello\nb,1,user,2,hi\nb,2,agent,,yes\n")
    result = prepare("table", path, tmp_path / "out", conversation_field="chat", exclude_users=save("erase.txt", "1"))
    assert (result["kept"], result["users"], result["dropped"]) == (2, 1, {"excluded_user": 2})


def test_a_list_that_names_nobody_gets_a_warning(save, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        prepare("table", save("a.jsonl", STAYING), tmp_path / "out", exclude_users=save("erase.txt", "18\n"))
    assert "erase.txt names no user" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        ("17\n1.23457E+11\n", "line 2: .*lost digits"),
        ("17\n".encode("utf-16"), "line 1: .*UTF-8"),
        ("José\n".encode("cp1252"), "line 1: .*UTF-8"),
        ("17\n170\tasked on Monday\n", "line 2: .*one user id a line"),
        ("17;170\n", "line 1: .*one user id a line"),
        *((f"1\n17{rest}\n", "line 2: .*several cells") for rest in (",170", ",2024-01-31", ",Ann Lee")),
        *((f"1\n17{mark}ann@example.com\n", "line 2: .*several cells") for mark in ",\t"),
        *((f"1\n{line}\n", "line 2: .*more than an id") for line in ("17 # asked Monday", '{"user": 17}', "17 170")),
    ],
)
def test_a_list_that_may_miss_someone_is_refused(save, tmp_path, content, message):
    erasures = tmp_path / "absent.txt" if content is None else save("erase.txt", content)
    with pytest.raises(DataError, match=message):
        prepare("table", save("a.jsonl", STAYING), tmp_path / "out", exclude_users=erasures)
    assert not (tmp_path / "out").exists()


def test_each_line_that_matches_nobody_is_named_though_others_match(save, tmp_path, caplog):
    path, erasures = save("a.jsonl", [*STAYING, ("Lee, Ann", "hi")]), save("erase.txt", '1\n\n18\n"Lee, Ann"\nNULL\n')
    assert prepare("table", path, tmp_path / "out", exclude_users=erasures)["dropped"] == {"excluded_user": 3}
    assert "on lines 3, 5." in caplog.text


def test_a_mistyped_site_gets_a_warning(save, tmp_path, caplog):
    posts = save("tor.stackexchange.com/Posts.xml", dump("posts", {"OwnerUserId": 5, "Body": "a"}))
    prepare("stackexchange", posts, tmp_path / "out", exclude_users=save("erase.txt", "torr.stackexchange.com/users/5"))
    assert "on line 1." in caplog.text


@pytest.mark.parametrize("between", [", ", " "])
@pytest.mark.parametrize(("source", "name"), [("news", "a.jsonl"), ("stackexchange", "Posts.xml")])
def test_two_urls_on_a_line_are_refused(save, tmp_path, source, name, between):
    erasures = save("erase.txt", between.join(f"https://superuser.com/users/{n}/x" for n in (1, 2)))
    with pytest.raises(DataError, match=r"erase\.txt, line 1: .*one user id a line"):
        prepare(source, save(name, dump("posts")), tmp_path / "out", exclude_users=erasures)
