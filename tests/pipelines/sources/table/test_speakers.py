"""A list of turns is one customer's, or is refused. The release says whose words in it are not protected."""

import json

import pytest
from upath import UPath

from pipelines.dataset.disclosures import disclosures_of
from pipelines.dataset.manifest import read_manifest
from pipelines.formats.cells import BadRow
from pipelines.prepare import prepare
from pipelines.sources.table.speakers import GroupChat, Roles, stored_roles


def test_a_customers_turn_by_another_author_is_not_the_rows():
    def roles_with(author):
        return stored_roles([{"role": "end-user", "authorid": author}, {"role": "agent"}], Roles(), "requesterid", "1")

    assert roles_with("1") == roles_with("Ann") == ["user", "assistant"]
    with pytest.raises(BadRow, match="two customers"):
        roles_with("2")


def test_naming_the_customers_role_lets_no_group_without_one_through():
    assert stored_roles([{"from": "Ann"}, {"from": "Bob"}], Roles(["Ann"]), "id", "1")[0] == "user"
    with pytest.raises(GroupChat):
        stored_roles([{"from": "Bob"}, {"from": "Dee"}], Roles(["Ann"]), "id", "2")


@pytest.mark.parametrize("content", [{"messages": [{"role": "user", "content": "a"}]}, {"text": "a"}])
def test_a_release_of_chats_says_that_others_in_them_are_not_protected(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(json.dumps({"user": 1, **content}))
    prepare("table", tmp_path / "a.jsonl", tmp_path / "out")
    sentences = " ".join(disclosures_of(read_manifest(UPath(tmp_path / "out"))))
    assert ("even if they are a user too" in sentences) == ("messages" in content)
