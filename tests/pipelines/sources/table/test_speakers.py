"""A list of turns is one customer's, or is refused. The release says whose words in it are not protected."""

import json

import pytest
from upath import UPath

from pipelines.dataset.disclosures import disclosures_of, is_same_dataset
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


TURNS = [{"role": "user", "content": "a"}]


def release_sentences(folder):
    return " ".join(disclosures_of(read_manifest(UPath(folder))))


@pytest.mark.parametrize("content", [{"messages": TURNS}, {"prompt": TURNS, "response": "b"}, {"text": "a"}])
def test_a_release_of_chats_says_that_others_in_them_are_not_protected(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(json.dumps({"user": 1, **content}))
    prepare("table", tmp_path / "a.jsonl", tmp_path / "out")
    assert ("even if they are a user too" in release_sentences(tmp_path / "out")) == ("text" not in content)


@pytest.mark.parametrize(
    ("source", "content", "sentence"),
    [
        ("table", "user,prompt,response\n1,a,b\n", "even if they are a user too"),
        ("stackexchange", "OwnerUserId,Body\n1,a\n", "Anyone can edit"),
    ],
)
def test_a_dataset_made_from_anothers_shards_discloses_all_that_it_does(save, tmp_path, source, content, sentence):
    prepare(source, save("a.csv", content), tmp_path / "first")
    prepare("grouper", tmp_path / "first", tmp_path / "second", keep_splits=True)
    assert release_sentences(tmp_path / "second").count(sentence) == 1
    # An earlier version stored no sentence on edits, and its datasets must still rebuild.
    second = read_manifest(UPath(tmp_path / "second"))
    earlier = second.model_copy(update={"not_covered": [text for text in second.not_covered if sentence not in text]})
    assert is_same_dataset(earlier, second)
