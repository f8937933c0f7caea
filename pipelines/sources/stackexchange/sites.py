"""Works out which Stack Exchange site each file of a dump belongs to. Only its path tells.

User ids are numbered per site, so a mistake here changes who is protected. If one site is taken for two, each of its
people becomes two users. If two sites are taken for one, strangers who have the same id become one user, and are
protected together and not each alone.
"""

import itertools
import logging
import re
from collections.abc import Callable, Hashable, Mapping, Set

from upath import UPath

from pipelines.dataset import DataError

EXPORT = "export"  # the kind of a CSV file. The kind of an XML file is its root element.

# Words that people put before a host in a file's name, and that no site is called.
_NOT_A_SITE = r"(?:\d+|\d{4}[a-z0-9]+|v\d+|posts|comments|users|www|data|dumps?|exports?|backup|copy|old|new|meta)\."
_SITE_NAME = rf"(?!{_NOT_A_SITE})[a-z0-9]+"
_LANGUAGE = "br|es|ja|pt|ru"
# Exactly the shapes that the network's hosts have, so nothing around one becomes part of it.
_HOST = re.compile(
    rf"(?<![a-z0-9])(?P<before>meta\.)?(?P<name>{_SITE_NAME}\.(?=(?:meta\.)?stackexchange)|(?:{_LANGUAGE})\.)?"
    r"(?P<after>meta\.)?(?P<domain>(?:stackexchange|stackoverflow|serverfault|superuser|askubuntu|stackapps)\.com"
    r"|mathoverflow\.net)"
)
# Dumps keep a site's first name, while its profiles' addresses have the present one.
_RENAMED_SITES = {
    "beer": "alcohol",
    "avp": "video",
    "programmers": "softwareengineering",
    "writers": "writing",
    "br": "pt",
    "moderators": "communitybuilding",
    "health": "medicalsciences",
    "cogsci": "psychology",
}
_ONE_SITE_REMEDY = "or pass --site NAME if all the files are from one site."
_log = logging.getLogger("usertune.prepare")


def find_site(text: str) -> str | None:
    """Returns the present host name of the first site that the text names, or None if it names none.

    The host may stand among other words, as in `stackoverflow.com-Posts` or `2023.tor.stackexchange.com (1)`.
    """
    for match in _HOST.finditer(text.lower()):
        domain = match["domain"]
        labels = []
        if match["name"] and domain in ("stackexchange.com", "stackoverflow.com"):
            name = match["name"].removesuffix(".")
            labels.append(_RENAMED_SITES.get(name, name))
        if match["before"] or match["after"]:
            labels.append("meta")  # it stood before the site's name until 2017
        site = ".".join([*labels, domain])
        if site != "stackexchange.com":  # that is the network, and not a site
            return site
    return None


def assign_sites(kinds: Mapping[UPath, str]) -> dict[UPath, str]:
    """Returns each file's site, given each file's kind: "posts", "comments", "users" or EXPORT.

    A host name in the path decides. If no path has one, XML files in one folder are one site with an empty name, and
    those in several are named after their folders. Raises DataError where one site could be taken for two.
    A Users.xml that belongs to no site's posts may be left out.
    """
    sites = _sites_by_host(kinds)
    unnamed_files = [file for file, kind in kinds.items() if file not in sites and kind in ("posts", "comments")]
    unnamed_folders = {file.parent for file in unnamed_files}
    if not sites and len(unnamed_folders) <= 1:
        export_count = sum(kind == EXPORT for kind in kinds.values())
        if export_count + len(unnamed_folders) > 1:
            _log.warning(
                "Taking all the files as one site, since no path names one. If they are from several, strangers "
                "with one id become one user: put each site's host in its files' names. If not, pass --site NAME."
            )
        return dict.fromkeys(kinds, "")  # one site: the folder's name must not change the data
    if unnamed_files and sites:
        raise DataError(
            f"Cannot tell which site {unnamed_files[0]} is from, and it may be one of the others. "
            f"Name its folder after the site's host, as in {min(sites.values())}, {_ONE_SITE_REMEDY}"
        )
    if unnamed_folders:
        sites = _sites_by_folder(kinds, unnamed_folders)
    _check_comments_have_posts(kinds, sites)
    return sites | _sites_of_unnamed_exports(kinds, sites)


def _sites_by_host(kinds: Mapping[UPath, str]) -> dict[UPath, str]:
    """Returns the sites that host names give: the nearest in a file's path, or else that of the XML files beside it."""
    sites_in_paths = {}
    for file in kinds:
        if site := _nearest_site_in_path(file):
            sites_in_paths[file] = site
    xml_sites_by_folder: dict[UPath, set[str]] = {}
    for file, site in sites_in_paths.items():
        if kinds[file] != EXPORT:
            xml_sites_by_folder.setdefault(file.parent, set()).add(site)
    sites_of_neighbours = {}
    for file in kinds:
        candidates = xml_sites_by_folder.get(file.parent, set())
        if len(candidates) == 1:
            sites_of_neighbours[file] = min(candidates)
    return sites_of_neighbours | sites_in_paths


def _nearest_site_in_path(file: UPath) -> str | None:
    for name in reversed(file.parts):
        if site := find_site(name):
            return site
    return None


def _sites_by_folder(kinds: Mapping[UPath, str], folders: Set[UPath]) -> dict[UPath, str]:
    """Returns, for each file in these folders, its folder's name as its site.

    The folders may be parts of one site, so each needs a Users.xml: network accounts then join a person's ids again.
    """
    folders_with_users = {file.parent for file, kind in kinds.items() if kind == "users"}
    folders_without_users = folders - folders_with_users
    if folders_without_users:
        raise DataError(
            f"Cannot tell which site {min(folders_without_users, key=str)} holds, and the folders may be parts of one. "
            f"Name each after its site's host, as in tor.stackexchange.com, {_ONE_SITE_REMEDY}"
        )
    return {file: file.parent.name.lower() for file in kinds if file.parent in folders}


def _sites_of_unnamed_exports(kinds: Mapping[UPath, str], sites: Mapping[UPath, str]) -> dict[UPath, str]:
    """Returns the input's only site for each export that has none yet. Raises DataError if it has several."""
    site, *other_sites = sorted(set(sites.values()))
    exports = [file for file, kind in kinds.items() if file not in sites and kind == EXPORT]
    for export in exports:
        if other_sites:
            raise DataError(
                f"Cannot tell which site {export} is from. Put the site in its name, as in stackoverflow.com.csv."
            )
        _log.warning("Taking %s to be from %s. If it is not, put its site's host in its name.", export.name, site)
    return dict.fromkeys(exports, site)


def _check_comments_have_posts(kinds: Mapping[UPath, str], sites: Mapping[UPath, str]) -> None:
    """Looks for a site with comments and no posts, which is the sign of one site under two names.

    Raises DataError if its name leaves a doubt, and otherwise warns if other sites have posts.
    """
    sites_with_posts = {site for file, site in sites.items() if kinds[file] == "posts"}
    comment_files = {site: file for file, site in sites.items() if kinds[file] == "comments"}
    for site in sorted(comment_files.keys() - sites_with_posts):
        if not find_site(site) or any(_may_be_same_site(site, other) for other in sites_with_posts):
            raise DataError(
                f"Cannot tell which site the comments in {comment_files[site]} belong to. Put them beside that site's "
                f"Posts.xml, in a folder named after its host, {_ONE_SITE_REMEDY}"
            )
        if sites_with_posts:
            _log.warning("%s has comments but no posts. If they go with other posts here, name both alike.", site)


def refuse_site_under_two_names(sites: Mapping[UPath, str], first_row_key: Callable[[UPath], Hashable | None]) -> None:
    """Raises DataError if two files open with the same row, and their sites' names differ but may mean one site.

    Only the files whose sites are in doubt are opened, with `first_row_key`.
    """
    names = set(sites.values())
    doubtful_names = set()
    for name in names:
        if any(_may_be_same_site(name, other) for other in names - {name}):
            doubtful_names.add(name)
    files_by_first_row: dict[Hashable, list[UPath]] = {}
    for file, site in sites.items():
        key = first_row_key(file) if site in doubtful_names else None
        if key is not None:
            files_by_first_row.setdefault(key, []).append(file)
    for files in files_by_first_row.values():
        for first, second in itertools.combinations(files, 2):
            if sites[first] != sites[second] and _may_be_same_site(sites[first], sites[second]):
                raise DataError(
                    f"{first} and {second} open with the same row, so they are one site under two names. "
                    f"Name both folders after its host, {_ONE_SITE_REMEDY}"
                )


def _may_be_same_site(site: str, other: str) -> bool:
    """Returns whether two names could mean one site.

    They could if either is not a host name. They could also if one ends in the other, since a word that is joined to
    the front of a host, as in `mytor.stackexchange.com`, cannot be told from a part of it.
    """
    if not (find_site(site) and find_site(other)):
        return True
    shorter, longer = sorted((site, other), key=len)
    return longer.endswith(shorter) and shorter.endswith(".stackexchange.com")


def sites_sharing_ids(site: str) -> set[str]:
    """Returns the sites on which a person has the same id as on this one: a main site and its meta site.

    The network's own meta site has ids of its own.
    """
    if site == "meta.stackexchange.com" or not find_site(site):
        return {site}
    main_site = re.sub(r"(?<![^.])meta\.", "", site)
    meta_site = find_site(f"meta.{main_site}")
    return {main_site, meta_site or site}
