"""The `stackexchange` source: the posts and comments of Stack Exchange dumps and CSV exports.

A user is an id on one site. If there are several sites and each has its Users.xml, a user is a network account,
which joins a person's ids on all of them.
"""

import functools
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sentencex
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.paths import PathLike
from pipelines.formats.archives import PackedFile, list_members, unpack
from pipelines.formats.cells import CellReader
from pipelines.formats.containers.zip_files import stored_file
from pipelines.formats.delimited.tsv_quotes import quotes_option
from pipelines.formats.html_text import MAX_TAGS, html_to_text
from pipelines.formats.inputs import find_files, open_bytes, plain_name, warn_of_passed_over
from pipelines.formats.spans import FileSpan, cut_into_spans
from pipelines.formats.xml_rows import check_start
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import BOT, NO_OWNER, Dropped, Record, Source, clean_text, make_record, malformed
from pipelines.sources.stackexchange.accounts import (
    NO_ACCOUNT,
    AccountTable,
    account_table_file,
    build_account_table,
    load_account_table,
)
from pipelines.sources.stackexchange.exports import (
    ExportSpan,
    cut_export,
    find_layout,
    read_export,
    repeated_optional_columns,
)
from pipelines.sources.stackexchange.posts import Post, first_row_key, read_dump
from pipelines.sources.stackexchange.sites import (
    EXPORT,
    assign_sites,
    find_site,
    refuse_site_under_two_names,
    sites_sharing_ids,
)

NOT_IN_USERS_XML = "not_in_users_xml"  # a reason to drop a record

_XML_NAME = re.compile(r"(?:.*[ ._-])?(posts|comments|users)(?:[ ._-].*)?\.xml")
_GZIP_READ_WHOLE_BYTES = 8 << 20  # a gzipped file up to this size is one part, and needs no unpacked copy
_START_BYTES = 1 << 16  # how much of an XML file is checked before the job starts
_MAX_ID_LENGTH = 20
# SITE/ID or the address of a profile. The groups are the site and the id.
_PROFILE = re.compile(r"(?:https?://)?([^/]+)/(?:users/|u/)?([^/?#]+)(?:[/?#]\S*)?", re.IGNORECASE)
_NETWORK_NAMES = ("account", "stackexchange.com")  # in place of a site, these say that the id is a network account
_SEVERAL_SITES_NOT_COVERED = (
    "A person who writes on several Stack Exchange sites, or on a site and its meta site, "
    "counts as a separate user on each."
)
_NO_ACCOUNT_NOT_COVERED = "A profile that Users.xml lists without a network account counts as a user of its own."
_log = logging.getLogger("usertune.prepare")


class SiteFile(NamedTuple):
    """An input file of posts or comments, or such a member of an archive, with the site that it is from."""

    packed: PackedFile
    kind: str  # "posts", "comments" or EXPORT
    site: str


class StackExchangePart(NamedTuple):
    """A part of the input: a span of one site's XML file or export."""

    span: FileSpan | ExportSpan
    kind: str
    site: str
    accounts_file: UPath | None  # the site's account table, if accounts are followed across sites

    @property
    def file(self) -> UPath:
        """The input file that the span is from."""
        return self.span.file


@dataclass(frozen=True, kw_only=True)
class StackExchangeSource(Source):
    """Reads the posts and comments of one or more Stack Exchange sites."""

    site_files: Sequence[SiteFile]
    users_files: Mapping[str, Sequence[PackedFile]]  # by site; empty unless accounts are followed across sites
    sentences: bool  # each sentence is an example
    cells: CellReader  # the exports' encoding and date order
    tsv_quotes: str | None

    def parts(self) -> list[SiteFile | str]:
        """Returns the name of each site whose account table must be built, and then the files of posts and comments."""
        return [*self.users_files, *self.site_files]

    def check(self) -> None:
        """Checks the first file's columns or its opening XML, unless it lies in an archive."""
        self._warn_of_repeated_columns()
        packed, kind, _ = self.site_files[0]
        if kind == EXPORT:
            find_layout(packed.file, self.cells.encoding, self.tsv_quotes)
        elif packed.member is None:
            with open_bytes(packed.file, lambda: 1) as stream:
                check_start(packed.file, kind, stream.read(_START_BYTES))

    def _warn_of_repeated_columns(self) -> None:
        """Warns of the first export that may lose its dates or titles because it has several columns of them."""
        for file in (packed.file for packed, kind, _ in self.site_files if kind == EXPORT):
            if names := repeated_optional_columns(file, self.cells.encoding, self.tsv_quotes):
                _log.warning(
                    "Warning: %s has several columns named %s. A row in which they differ is kept without that value. "
                    "To keep it, rename all but the post's own column.",
                    file,
                    " and ".join(map(repr, names)),
                )
                return

    def unpack(self, part: SiteFile | str, scratch: UPath) -> list[StackExchangePart]:
        """Returns a file's spans. For a site's name, it writes the site's account table and returns nothing to read."""
        if isinstance(part, str):
            account_table_file(scratch, part).write_bytes(build_account_table(self.users_files[part], scratch))
            return []
        file_spans = self._cut_file(part, scratch)
        accounts_file = account_table_file(scratch, part.site) if self.users_files else None
        return [StackExchangePart(span, part.kind, part.site, accounts_file) for span in file_spans]

    def _cut_file(self, site_file: SiteFile, scratch: UPath) -> Sequence[FileSpan | ExportSpan]:
        """Returns the file's spans, after unpacking it into `scratch` if it is archived, or gzipped and large."""
        packed, kind, _ = site_file
        if kind == EXPORT:
            return cut_export(packed.file, self.cells, self.tsv_quotes)
        is_small = packed.member is None and packed.file.stat().st_size <= _GZIP_READ_WHOLE_BYTES
        if is_small and not packed.is_plain:
            return [FileSpan(packed.path, packed.file)]
        xml_file = unpack(packed, scratch, functools.partial(check_start, packed.path, kind))
        return cut_into_spans(packed.path, xml_file)

    def read(self, part: StackExchangePart) -> Iterator[Record | Dropped]:
        """Yields a result for each post or comment in the span."""
        accounts = load_account_table(part.accounts_file) if part.accounts_file else None
        posts = read_export(part.span) if isinstance(part.span, ExportSpan) else read_dump(part.span, part.kind)
        for post in posts:
            yield post if isinstance(post, Dropped) else self._to_record(part, accounts, post)

    def _to_record(self, part: StackExchangePart, accounts: AccountTable | None, post: Post) -> Record | Dropped:
        """Returns the post as plain text with its user, or why it is dropped."""
        try:
            owner = normalise_id(post.owner)
        except AmbiguousId as error:
            raise DataError(f"{part.file}, line {post.line}: {error}. Export the ids as text.") from None
        if owner is None:
            return Dropped(NO_OWNER)
        if not owner.removeprefix("-").isdecimal() or len(owner) > _MAX_ID_LENGTH:
            return malformed(post.line, "the user id is not a whole number")
        if owner.startswith("-"):  # Stack Exchange's own bots have negative ids
            return Dropped(BOT)
        user = _user_key(part.site, int(owner), accounts)
        if user is None:
            # The person may have an account that we cannot see. Keeping this id would then make them two users.
            return Dropped(NOT_IN_USERS_XML)
        if post.html.count("<") > MAX_TAGS:
            return malformed(post.line, f"the post is over the limit of {MAX_TAGS:,} tags")
        text = f"{clean_text(post.text)}\n\n{html_to_text(post.html)}" if post.html else post.text
        return make_record(user, text, date=post.date, cut=_split_sentences if self.sentences else None)

    def users_named(self, spelling: str) -> list[str]:
        """Returns the users that a line of --exclude-users means.

        The line is an id, `SITE/ID`, `account/ID`, or the address of a profile. An id on a site also means the same id
        on its meta site, and the other way round.
        """
        input_sites = sorted({site_file.site for site_file in self.site_files})
        named_site, user_id = _parse_user_reference(spelling)
        if named_site in _NETWORK_NAMES:
            if not self.users_files:
                raise ValueError("an account is known only when there are several sites, each with its Users.xml")
            return [f"account:{int(user_id)}"]
        if not sites_sharing_ids(named_site).intersection(input_sites):
            if find_site(named_site) and all(map(find_site, input_sites)):
                return []  # a site that is not in the input
            if len(input_sites) > 1:
                example = f"{input_sites[0]}/{user_id}"
                raise ValueError(f"{quoted(spelling)} names none of the input's sites, as {example} would")
            named_site = input_sites[0]
        sites = sites_sharing_ids(named_site).intersection(input_sites)
        users = {self._user_key_at_launch(site, int(user_id)) for site in sites}
        return sorted(filter(None, users))

    def _user_key_at_launch(self, site: str, user_id: int) -> str | None:
        """Returns `_user_key` of the id, without the account tables that the workers build later."""
        files = tuple(self.users_files.get(site, ()))
        versions = tuple(file.fs.ukey(file.path) for file in (stored_file(packed.file) for packed in files))
        accounts = _account_table_at_launch(files, versions) if files else None
        return _user_key(site, user_id, accounts)


def _parse_user_reference(spelling: str) -> tuple[str, str]:
    """Returns the site that a line of --exclude-users names, which is empty for a bare id, and the id's digits."""
    if match := _PROFILE.fullmatch(spelling):
        name = match[1].strip().lower()
        user_id = normalise_id(match[2])
    else:
        name = ""
        user_id = normalise_id(spelling)
    if user_id is None or not user_id.isdecimal() or len(user_id) > _MAX_ID_LENGTH:
        raise ValueError(f"{quoted(spelling)} is not a user id, SITE/ID, account/ID or a profile's address")
    if site := find_site(name):
        return site, user_id
    return name.removeprefix("www."), user_id


def _user_key(site: str, user_id: int, accounts: AccountTable | None) -> str | None:
    """Returns the `Record.user` of an id: its network account if one is known, and otherwise `SITE/ID`.

    Returns None if there is a table and it does not list the id.
    """
    account = NO_ACCOUNT if accounts is None else accounts.account_of(user_id)
    if account is None:
        return None
    return f"{site}/{user_id}" if account == NO_ACCOUNT else f"account:{account}"


@functools.cache
def _account_table_at_launch(users_files: tuple[PackedFile, ...], versions: tuple[str, ...]) -> AccountTable:
    """Builds a site's account table in this process.

    --exclude-users is resolved where the job is launched, before any worker has built the tables. `versions` is only
    part of the cache's key, so that a file that has changed is read again.
    """
    with tempfile.TemporaryDirectory() as scratch:
        return AccountTable(build_account_table(users_files, UPath(scratch)))


def _split_sentences(text: str) -> Iterator[str]:
    return map(str.strip, sentencex.segment("en", text))


def _kind_of(file: UPath) -> str | None:
    """Returns "posts", "comments", "users" or EXPORT by the file's name, or None for any other file."""
    if plain_name(file).endswith((".csv", ".tsv")):
        return EXPORT
    match = _XML_NAME.fullmatch(plain_name(file))
    return match[1] if match else None


def _is_archive(file: UPath) -> bool:
    return file.suffix.lower() == ".7z"


def _is_readable_member(packed: PackedFile) -> bool:
    """Returns whether a member of an archive is a plain XML file that is not hidden."""
    return str(packed.member).lower().endswith(".xml") and not packed.path.name.startswith(".")


def _find_inputs(inputs: Sequence[PathLike], out: UPath) -> dict[PackedFile, str]:
    """Returns each file or archive member to read, with its kind."""
    description = "a dump's .7z files, its Posts.xml, Comments.xml and Users.xml, or .csv exports"
    files = find_files(inputs, out, lambda file: _is_archive(file) or _kind_of(file) is not None, description)
    candidates: list[PackedFile] = []
    for file in files:
        if _is_archive(file):
            members = list_members(file)
            candidates.extend(filter(_is_readable_member, members))
            warn_of_passed_over([one.path for one in members if not (_is_readable_member(one) and _kind_of(one.path))])
        else:
            candidates.append(PackedFile(file))
    kinds = {}
    for packed in candidates:
        if kind := _kind_of(packed.path):
            kinds[packed] = kind
    if all(kind == "users" for kind in kinds.values()):
        raise DataError(f"Found no posts or comments in {files[0]}. Give {description}.")
    return kinds


def _sites_of_files(kinds: Mapping[PackedFile, str], site_option: str | None) -> dict[UPath, str]:
    """Returns the site of each path: the one that --site names, or else what the paths tell."""
    kinds_by_path = {packed.path: kind for packed, kind in kinds.items()}
    if site_option is not None:
        site = find_site(site_option) or site_option.strip().lower()
        return dict.fromkeys(kinds_by_path, site)
    return assign_sites(kinds_by_path)


def _refuse_repeated_dumps(site_files: Sequence[SiteFile]) -> None:
    """Raises DataError if two XML files are dumps of one site under two names.

    Archives are not checked: they keep the names that they were published under, and are slow to look into.
    """
    xml_files = [file for file in site_files if file.kind != EXPORT and file.packed.member is None]
    sites = {file.packed.file: file.site for file in xml_files}
    kinds = {file.packed.file: file.kind for file in xml_files}
    refuse_site_under_two_names(sites, lambda file: first_row_key(file, kinds[file]))


def _users_files_to_follow(
    kinds: Mapping[PackedFile, str], sites: Mapping[UPath, str], site_names: Sequence[str]
) -> dict[str, list[PackedFile]]:
    """Returns each site's Users.xml files if there are several sites and all have one, and otherwise nothing."""
    all_users_files = [packed for packed, kind in kinds.items() if kind == "users"]
    users_files = {}
    for site in site_names:
        users_files[site] = [packed for packed in all_users_files if sites.get(packed.path) == site]
    sites_without = [site for site in site_names if not users_files[site]]
    if 0 < len(sites_without) < len(site_names):
        _log.warning("%s has no Users.xml, so a person on several sites is a separate user on each.", sites_without[0])
    if sites_without or len(site_names) == 1:
        return {}
    return users_files


def open_stackexchange(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    site: str | None = None,
    sentences: bool = False,
    encoding: str = "utf-8",
    date_order: str | None = None,
    tsv_quotes: str | None = None,
) -> StackExchangeSource:
    """Returns the source for the dumps and exports. The keywords are the flags of `prepare stackexchange`."""
    kinds = _find_inputs(inputs, out)
    sites = _sites_of_files(kinds, site)
    site_files = [SiteFile(packed, kind, sites[packed.path]) for packed, kind in kinds.items() if kind != "users"]
    _refuse_repeated_dumps(site_files)
    site_names = sorted({site_file.site for site_file in site_files})
    users_files = _users_files_to_follow(kinds, sites, site_names)

    not_covered: tuple[str, ...]
    if users_files:
        privacy_unit = "Stack Exchange account, across sites"
        not_covered = (_NO_ACCOUNT_NOT_COVERED,)
    else:
        privacy_unit = "account on one Stack Exchange site"
        not_covered = (_SEVERAL_SITES_NOT_COVERED,) if len(site_names) > 1 else ()
    files_read = {site_file.packed.file for site_file in site_files}
    for files in users_files.values():
        files_read.update(packed.file for packed in files)
    return StackExchangeSource(
        site_files=site_files,
        users_files=users_files,
        sentences=sentences,
        cells=CellReader(encoding, date_order),
        tsv_quotes=tsv_quotes,
        files=sorted(files_read, key=str),
        options={"site": site, "sentences": sentences, "encoding": encoding, "date_order": date_order}
        | quotes_option(tsv_quotes),
        unit=privacy_unit,
        not_covered=not_covered,
    )
