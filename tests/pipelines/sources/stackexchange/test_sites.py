"""One site's accounts must never be split by how its files are named."""

import itertools

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.sources import open_source
from pipelines.sources.stackexchange.sites import find_site
from tests.pipelines.sources.stackexchange.dumps import dump

POSTS = dump("posts", {"OwnerUserId": 7, "Body": "a post"})
COMMENTS = dump("comments", {"UserId": 7, "Text": "a comment"})
HOSTS = [
    *("tor.stackexchange.com", "3dprinting.stackexchange.com", "tor.meta.stackexchange.com", "meta.stackexchange.com"),
    *("stackoverflow.com", "meta.stackoverflow.com", "ru.stackoverflow.com", "ru.meta.stackoverflow.com"),
    *("superuser.com", "meta.askubuntu.com", "mathoverflow.net", "meta.mathoverflow.net"),
]


@pytest.fixture
def users(read, save, tmp_path):
    def count(names, **options):
        for name in names:
            save(name, COMMENTS if "Comments" in name.rpartition("/")[2] else POSTS)
        results = read("stackexchange", tmp_path, **options)
        assert len(results) == len(names)
        return len({result.user for result in results})

    return count


@pytest.mark.parametrize("host", HOSTS)
def test_nothing_around_a_host_becomes_part_of_it(host):
    before = ["", "Posts.", "2023.", "2023.09.12.", "20230912.", "www.", "dump.2024q1.", "any-", "any_", "https://"]
    for prefix, suffix in itertools.product(before, ["", ".xml", ".7z", "-Posts", " (1)", ".2023", "/users/7"]):
        assert find_site(prefix + host + suffix) == find_site((prefix + host + suffix).upper()) == host


@pytest.mark.parametrize("host", [host for host in HOSTS if host != "meta.stackexchange.com"])
def test_any_dotted_word_before_a_host_is_passed_over(host):
    assert {find_site(f"{word}.{host}") for word in ("mine", "a.b.c", "metadata", "mymeta", "notes")} == {host}


@pytest.mark.parametrize(
    "names",
    [
        ["x/Posts.xml", "x/Comments.xml"],
        ["Posts.tor.stackexchange.com.xml", "Comments.tor.stackexchange.com.xml"],
        ["Posts.tor.stackexchange.com.xml", "Comments.xml"],
        ["2023.tor.stackexchange.com/Posts.xml", "2024.tor.stackexchange.com/Posts.xml"],
        ["Posts.stackoverflow.com.xml", "Comments.stackoverflow.com.xml"],
        ["stackoverflow.com-Posts/Posts.xml", "stackoverflow.com-Comments/Comments.xml"],
        ["2023/tor.stackexchange.com/Posts.xml", "Tor.StackExchange.com (1)/new/Posts.xml"],
        ["meta.tor.stackexchange.com/Posts.xml", "tor.meta.stackexchange.com/Posts.xml"],
        ["beer.stackexchange.com/Posts.xml", "alcohol.stackexchange.com/Posts.xml"],
    ],
    ids=str,
)
def test_one_site_under_several_names_has_one_user_for_an_id(users, names):
    assert users(names) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["tor.stackexchange.com/Posts.xml", "tor.stackexchange.com/Comments.xml", "superuser.com/Posts.xml"],
        ["Posts.ai.stackexchange.com.xml", "Comments.ai.stackexchange.com.xml", "Posts.genai.stackexchange.com.xml"],
    ],
    ids=str,
)
def test_two_sites_have_two(users, names):
    assert users(names) == 2


@pytest.mark.parametrize(
    "names",
    [
        ["part1/Posts.xml", "part2/Posts.xml"],
        ["stackexchange.com/2023/Posts.xml", "stackexchange.com/2024/Posts.xml"],
        ["posts/Posts.xml", "comments/Comments.xml"],
        ["tor/Posts.xml", "tor.stackexchange.com/Comments.xml"],
        ["tor.stackexchange.com/Posts.xml", "more/Comments.xml"],
        ["tor.stackexchange.com/Posts.xml", "downloads/Posts.xml"],
        ["mytor.stackexchange.com/Posts.xml", "tor.stackexchange.com/Comments.xml"],
        [
            "tor.stackexchange.com/Posts.xml",
            "tor.stackexchange.com/Comments.xml",
            "mytor.stackexchange.com/Comments.xml",
        ],
        ["meta.stackexchange.com/Posts.xml", "mine.meta.stackexchange.com/Comments.xml"],
    ],
    ids=str,
)
def test_files_that_may_be_one_site_are_refused_until_it_is_named(users, names):
    with pytest.raises(DataError, match=r"Cannot tell which site.*--site"):
        users(names)
    assert users(names, site="tor") == 1


def test_comments_of_a_plainly_different_site_are_read_with_a_warning(users, caplog):
    assert users(["tor.stackexchange.com/Posts.xml", "ai.stackexchange.com/Comments.xml"]) == 2
    assert "ai.stackexchange.com has comments but no posts" in caplog.text


def test_stray_comments_are_noticed_beside_a_site_that_has_its_own(users, caplog):
    assert (
        users(["stackoverflow.com/Posts.xml", "stackoverflow.com/Comments.xml", "ru.stackoverflow.com/Comments.xml"])
        == 2
    )
    assert "ru.stackoverflow.com has comments but no posts" in caplog.text


@pytest.mark.parametrize(
    "folders",
    [
        ("tor.stackexchange.com", "mytor.stackexchange.com"),
        ("meta.stackexchange.com", "latest.meta.stackexchange.com"),
    ],
    ids=str,
)
def test_where_names_leave_a_doubt_the_first_row_shows_two_dumps_of_one_site(read, save, tmp_path, folders):
    def write(folder, created):
        first = {"Id": 1, "CreationDate": created, "OwnerUserId": 7, "Body": f"as edited by {folder}"}
        save(f"{folder}/Posts.xml", dump("posts", first))

    write(folders[0], "2013-09-25T17:02:11.120")
    write(folders[1], "2016-08-02T15:39:14.947")
    assert len({result.user for result in read("stackexchange", tmp_path)}) == 2
    write(folders[1], "2013-09-25T17:02:11.120")
    with pytest.raises(DataError, match=r"one site under two names.*--site"):
        read("stackexchange", tmp_path)
    assert len({result.user for result in read("stackexchange", tmp_path, site="tor")}) == 1


@pytest.mark.parametrize(
    "pair",
    [
        ["tor.meta.stackexchange.com", "tor.stackexchange.com"],
        ["meta.stackoverflow.com", "stackoverflow.com"],
        ["ru.meta.stackoverflow.com", "ru.stackoverflow.com"],
        ["meta.stackexchange.com"],
    ],
    ids=str,
)
def test_an_erasure_covers_a_site_and_its_meta_site_which_share_ids(save, tmp_path, pair):
    source = open_source(
        "stackexchange", [save(f"{host}/Posts.xml", POSTS) for host in HOSTS], UPath(tmp_path / "out"), {}
    )
    for host in pair:
        assert source.users_named(f"https://{host}/users/7/ann") == [f"{site}/7" for site in pair]


def test_folders_of_any_name_are_read_when_their_accounts_join_people(read, save, tmp_path):
    for folder in ("part1", "part2"):
        save(f"{folder}/Posts.xml", POSTS)
        save(f"{folder}/Users.xml", dump("users", {"Id": 7, "AccountId": 70}))
    assert [result.user for result in read("stackexchange", tmp_path)] == ["account:70"] * 2


def test_several_exports_that_name_no_site_get_a_warning(read, save, caplog):
    files = [save(name, "OwnerUserId,Body\n5,a\n") for name in ("tor.csv", "beer.csv")]
    read("stackexchange", files[0])
    read("stackexchange", *files, site="tor")
    assert not caplog.text
    read("stackexchange", *files)
    assert "Taking all the files as one site" in caplog.text
