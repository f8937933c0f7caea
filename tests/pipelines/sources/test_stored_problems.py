"""What a manifest says of a malformed record holds none of that record."""

import pytest

from tests.pipelines.sources.stackexchange.dumps import dump


@pytest.mark.parametrize(
    ("source", "name", "content", "options"),
    [
        ("table", "a.csv", "user,text,day\nbob,hi,secret\n", {"date_field": "day"}),
        ("stackexchange", "a.csv", "UserId,Text,CreationDate\n1,hi,secret\n", {}),
        ("stackexchange", "Posts.xml", dump("posts", {"OwnerUserId": 1, "Body": "hi", "CreationDate": "secret"}), {}),
        ("email", "a.eml", "From: bob@example.com\nContent-Type: text/plain; charset=secret\n\ncafé\n", {}),
    ],
    ids=["table", "export", "dump", "mail"],
)
def test_a_problem_quotes_no_value(read, save, source, name, content, options):
    (result,) = read(source, save(name, content), **options)
    assert result.reason == "malformed"
    assert "secret" not in result.problem
