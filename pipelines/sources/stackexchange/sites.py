"""Works out which Stack Exchange site each file of a dump belongs to. Only its path tells.

Taking one site for two splits all its users. Taking two for one merges strangers, who are then protected
together and not each alone.
"""

import itertools
import logging
import re
from collections.abc import Callable, Hashable, Mapping

from upath import UPath

from pipelines.dataset import DataError

EXPORT = "export"  # the kind of a CSV file. The kind of an XML file is its root element.

# Words that people put before a host in a file's name, and that no site is called.
_NOT_A_SITE = r"(?:\d+|\d{4}[a-z0-9]+|v\d+|posts|comments|users|www|data|dumps?|exports?|backup|copy|old|new|meta)\."
_NAME = rf"(?!{_NOT_A_SITE})[a-z0-9]+"
_LANGUAGE = "br|es|ja|pt|ru"
# Exactly the shapes that the network's hosts have, so nothing around one becomes part of it.
_HOST = re.compile(
    rf"(?<![a-z0-9])(?P<before>meta\.)?(?P<name>{_NAME}\.(?=(?:meta\.)?stackexchange)|(?:{_LANGUAGE})\.)?"
    r"(?P<after>meta\.)?(?P<domain>(?:stackexchange|stackoverflow|serverfault|superuser|askubuntu|stackapps)\.com"
    r"|mathoverflow\.net)"
)
# Dumps keep a site's first name, while its profiles' addresses have the present one.
_RENAMED = {"beer": "alcohol", "avp": "video", "programmers": "softwareengineering", "writers": "writing", "br": "pt"}
_RENAMED |= {"moderators": "communitybuilding", "health": "medicalsciences", "cogsci": "psychology"}
_ONE_SITE = "or pass --site NAME if all the files are from one site."
_log = logging.getLogger("usertune.prepare")


def site_in(text: str) -> str | None:
    """The first site that the text names, as in `stackoverflow.com-Posts` or `2023.tor.stackexchange.com (1)`."""
    for match in _HOST.finditer(text.lower()):
        name, domain = (match["name"] or "").removesuffix("."), match["domain"]
        if domain not in ("stackexchange.com", "stackoverflow.com"):
            name = ""
        meta = "meta" if match["before"] or match["after"] else ""  # it stood before the name until 2017
        if (site := ".".join(filter(None, (_RENAMED.get(name, name), meta, domain)))) != "stackexchange.com":
            return site
    return None


def name_sites(kinds: Mapping[UPath, str]) -> dict[UPath, str]:
    """Maps each file to its site. A Users.xml that belongs to no site's posts is left out."""
    sites = _by_host(kinds)
    unnamed = [file for file, kind in kinds.items() if file not in sites and kind in ("posts", "comments")]
    folders = {file.parent for file in unnamed}
    if not sites and len(folders) <= 1:
        exports = sum(kind == EXPORT for kind in kinds.values())
        if exports + len(folders) > 1:
            _log.warning(
                "Taking all the files as one site, since no path names one. If they are from several, strangers "
                "with one id become one user: put each site's host in its files' names. If not, pass --site NAME."
            )
        return dict.fromkeys(kinds, "")  # one site: the folder's name must not change the data
    if unnamed and sites:
        raise DataError(
            f"Cannot tell which site {unnamed[0]} is from, and it may be one of the others. "
            f"Name its folder after the site's host, as in {min(sites.values())}, {_ONE_SITE}"
        )
    if folders:
        # With Users.xml beside all posts, accounts join a person again whatever the folders are.
        if bare := folders - {file.parent for file, kind in kinds.items() if kind == "users"}:
            raise DataError(
                f"Cannot tell which site {min(bare, key=str)} holds, and the folders may be parts of one. "
                f"Name each after its site's host, as in tor.stackexchange.com, {_ONE_SITE}"
            )
        sites = {file: file.parent.name.lower() for file in kinds if file.parent in folders}
    _check_comments(kinds, sites)
    only, *others = sorted(set(sites.values()))
    for export in [file for file, kind in kinds.items() if file not in sites and kind == EXPORT]:
        if others:
            raise DataError(
                f"Cannot tell which site {export} is from. Put the site in its name, as in stackoverflow.com.csv."
            )
        _log.warning("Taking %s to be from %s. If it is not, put its site's host in its name.", export.name, only)
        sites[export] = only
    return sites


def _by_host(kinds: Mapping[UPath, str]) -> dict[UPath, str]:
    """By the nearest host in a file's path or, failing that, by the one site of the XML files beside it."""
    sites = {file: host for file in kinds if (host := next(filter(None, map(site_in, reversed(file.parts))), None))}
    beside: dict[UPath, set[str]] = {}
    for file, site in sites.items():
        if kinds[file] != EXPORT:
            beside.setdefault(file.parent, set()).add(site)
    return {file: min(beside[file.parent]) for file in kinds if len(beside.get(file.parent, ())) == 1} | sites


def _check_comments(kinds: Mapping[UPath, str], sites: Mapping[UPath, str]) -> None:
    """Comments without their posts are the sign of one site under two names."""
    posts, comments = (
        {site: file for file, site in sites.items() if kinds[file] == kind} for kind in ("posts", "comments")
    )
    for site in sorted(comments.keys() - posts.keys()):
        if not site_in(site) or any(_may_be_one(site, other) for other in posts):
            raise DataError(
                f"Cannot tell which site the comments in {comments[site]} belong to. Put them beside that site's "
                f"Posts.xml, in a folder named after its host, {_ONE_SITE}"
            )
        if posts:
            _log.warning("%s has comments but no posts. If they go with other posts here, name both alike.", site)


def refuse_copies(sites: Mapping[UPath, str], opening: Callable[[UPath], Hashable | None]) -> None:
    """Where names leave a doubt, two files that open with the same row are two dumps of one site."""
    names = set(sites.values())
    doubtful = {name for name in names if any(_may_be_one(name, other) for other in names - {name})}
    alike: dict[Hashable, list[UPath]] = {}
    for file, site in sites.items():
        if site in doubtful and (row := opening(file)) is not None:
            alike.setdefault(row, []).append(file)
    for files in alike.values():
        for first, second in itertools.combinations(files, 2):
            if sites[first] != sites[second] and _may_be_one(sites[first], sites[second]):
                raise DataError(
                    f"{first} and {second} open with the same row, so they are one site under two names. "
                    f"Name both folders after its host, {_ONE_SITE}"
                )


def _may_be_one(site: str, other: str) -> bool:
    """A word joined to the front of a host, as in `mytor.stackexchange.com`, cannot be told from part of it."""
    if not (site_in(site) and site_in(other)):
        return True
    short, long = sorted((site, other), key=len)
    return long.endswith(short) and short.endswith(".stackexchange.com")


def sharing_ids(site: str) -> set[str]:
    """A site and its meta site give a person the same id. The network's own meta site has ids of its own."""
    if site == "meta.stackexchange.com" or not site_in(site):
        return {site}
    main = re.sub(r"(?<![^.])meta\.", "", site)
    return {main, site_in(f"meta.{main}") or site}
