"""The `stackexchange` source: the posts and comments of Stack Exchange dumps and CSV exports."""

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
from pipelines.formats.archives import Packed, members, unpack
from pipelines.formats.cells import Cells
from pipelines.formats.html_text import MAX_TAGS, html_to_text
from pipelines.formats.inputs import find_files, open_bytes, plain_name
from pipelines.formats.spans import FileSpan, spans
from pipelines.formats.xml_rows import check_start
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import BOT, NO_OWNER, Dropped, Record, Source, clean, malformed, record
from pipelines.sources.stackexchange.accounts import NO_ACCOUNT, Accounts, build_table, load_accounts, table_file
from pipelines.sources.stackexchange.exports import Export, cut_export, find_layout, read_export
from pipelines.sources.stackexchange.posts import Post, opening, read_dump
from pipelines.sources.stackexchange.sites import EXPORT, name_sites, refuse_copies, sharing_ids, site_in

UNLISTED = "not_in_users_xml"

_XML_NAME = re.compile(r"(?:.*[ ._-])?(posts|comments|users)(?:[ ._-].*)?\.xml")
_GZIP_READ_WHOLE_BYTES = 8 << 20
_START_BYTES = 1 << 16
_LONGEST_ID = 20
_PROFILE = re.compile(r"(?:https?://)?([^/]+)/(?:users/|u/)?([^/?#]+)(?:[/?#]\S*)?", re.IGNORECASE)
_NETWORK = ("account", "stackexchange.com")
_SEVERAL_SITES = (
    "A person who writes on several Stack Exchange sites, or on a site and its meta site, "
    "counts as a separate user on each."
)
_NO_ACCOUNT = "A profile that Users.xml lists without a network account counts as a user of its own."
_log = logging.getLogger("usertune.prepare")


class Input(NamedTuple):
    packed: Packed
    kind: str  # "posts", "comments" or EXPORT
    site: str


class Part(NamedTuple):
    span: FileSpan | Export
    kind: str
    site: str
    accounts: UPath | None  # the site's table, if accounts are followed across sites

    @property
    def file(self) -> UPath:
        return self.span.file

    @property
    def not_covered(self) -> tuple[str, ...]:
        return self.span.not_covered if isinstance(self.span, Export) else ()


@dataclass(frozen=True, kw_only=True)
class StackExchange(Source):
    inputs: Sequence[Input]
    users_files: Mapping[str, Sequence[Packed]]  # by site; empty unless accounts are followed across sites
    sentences: bool
    cells: Cells  # how exports are spelt

    def parts(self) -> list[Input | str]:
        """A site's name stands for the work of reading its Users.xml."""
        return [*self.users_files, *self.inputs]

    def check(self) -> None:
        packed, kind, _ = self.inputs[0]
        if kind == EXPORT:
            find_layout(packed.file, self.cells.encoding)
        elif packed.member is None:
            with open_bytes(packed.file, lambda: 1) as stream:
                check_start(packed.file, kind, stream.read(_START_BYTES))

    def unpack(self, part: Input | str, scratch: UPath) -> list[Part]:
        if isinstance(part, str):
            table_file(scratch, part).write_bytes(build_table(self.users_files[part], scratch))
            return []
        packed, kind, site = part
        small = packed.member is None and packed.file.stat().st_size <= _GZIP_READ_WHOLE_BYTES
        cut: Sequence[FileSpan | Export]
        if kind == EXPORT:
            cut = cut_export(packed.file, self.cells.encoding, self.cells.date_order)
        elif small and not packed.is_plain:
            cut = [FileSpan(packed.path, packed.file)]
        else:
            cut = spans(packed.path, unpack(packed, scratch, functools.partial(check_start, packed.path, kind)))
        accounts = table_file(scratch, site) if self.users_files else None
        return [Part(span, kind, site, accounts) for span in cut]

    def read(self, part: Part) -> Iterator[Record | Dropped]:
        accounts = load_accounts(part.accounts) if part.accounts else None
        for post in read_export(part.span) if isinstance(part.span, Export) else read_dump(part.span, part.kind):
            yield post if isinstance(post, Dropped) else self._record(part, accounts, post)

    def _record(self, part: Part, accounts: Accounts | None, post: Post) -> Record | Dropped:
        try:
            owner = normalise_id(post.owner)
        except AmbiguousId as error:
            raise DataError(f"{part.file}, line {post.line}: {error}. Export the ids as text.") from None
        if owner is None:
            return Dropped(NO_OWNER)
        if not owner.removeprefix("-").isdecimal() or len(owner) > _LONGEST_ID:
            return malformed(post.line, "the user id is not a whole number")
        if owner.startswith("-"):
            return Dropped(BOT)
        if (user := _user(part.site, int(owner), accounts)) is None:
            return Dropped(UNLISTED)  # keeping it apart would split whoever has an account that we cannot see
        if post.html.count("<") > MAX_TAGS:
            return malformed(post.line, f"the post is over the limit of {MAX_TAGS:,} tags")
        text = f"{clean(post.text)}\n\n{html_to_text(post.html)}" if post.html else post.text
        return record(user, text, date=post.date, cut=_sentences if self.sentences else None)

    def users_named(self, spelling: str) -> list[str]:
        """An id, `SITE/ID`, `account/ID`, or the address of a profile."""
        sites = sorted({site for _, _, site in self.inputs})
        match = _PROFILE.fullmatch(spelling)
        name, number = (match[1].strip().lower(), normalise_id(match[2])) if match else ("", normalise_id(spelling))
        if number is None or not number.isdecimal() or len(number) > _LONGEST_ID:
            raise ValueError(f"{quoted(spelling)} is not a user id, SITE/ID, account/ID or a profile's address")
        name = site_in(name) or name.removeprefix("www.")
        if name in _NETWORK:
            if not self.users_files:
                raise ValueError("an account is known only when there are several sites, each with its Users.xml")
            return [f"account:{int(number)}"]
        if not sharing_ids(name).intersection(sites):
            if site_in(name) and all(map(site_in, sites)):
                return []  # a site that is not in the input
            if len(sites) > 1:
                raise ValueError(f"{quoted(spelling)} names none of the input's sites, as {sites[0]}/{number} would")
            name = sites[0]
        users = {self._user_here(site, int(number)) for site in sharing_ids(name).intersection(sites)}
        return sorted(filter(None, users))

    def _user_here(self, site: str, user_id: int) -> str | None:
        files = tuple(self.users_files.get(site, ()))
        versions = tuple(file.fs.ukey(file.path) for file, _ in files)
        return _user(site, user_id, _accounts_here(files, versions) if files else None)


def _user(site: str, user_id: int, accounts: Accounts | None) -> str | None:
    account = NO_ACCOUNT if accounts is None else accounts.of(user_id)
    if account is None:
        return None
    return f"{site}/{user_id}" if account == NO_ACCOUNT else f"account:{account}"


@functools.cache
def _accounts_here(users_files: tuple[Packed, ...], versions: tuple[str, ...]) -> Accounts:
    """Erasures are settled where the job is launched, before any worker has made the tables.

    `versions` keeps a changed file from being answered out of the cache.
    """
    with tempfile.TemporaryDirectory() as scratch:
        return Accounts(build_table(users_files, UPath(scratch)))


def _sentences(text: str) -> Iterator[str]:
    return map(str.strip, sentencex.segment("en", text))


def _kind(file: UPath) -> str | None:
    if plain_name(file).endswith((".csv", ".tsv")):
        return EXPORT
    match = _XML_NAME.fullmatch(plain_name(file))
    return match[1] if match else None


def _is_archive(file: UPath) -> bool:
    return file.suffix.lower() == ".7z"


def _find(inputs: Sequence[PathLike], out: UPath) -> dict[Packed, str]:
    """Each file to read, with its kind."""
    description = "a dump's .7z files, its Posts.xml, Comments.xml and Users.xml, or .csv exports"
    files = find_files(inputs, out, lambda file: _is_archive(file) or _kind(file) is not None, description)
    found = [packed for file in files for packed in (members(file) if _is_archive(file) else [Packed(file)])]
    kinds = {
        packed: kind
        for packed in found
        if (kind := _kind(packed.path))
        and (packed.member is None or (packed.member.lower().endswith(".xml") and not packed.path.name.startswith(".")))
    }
    if not set(kinds.values()) - {"users"}:
        raise DataError(f"Found no posts or comments in {files[0]}. Give {description}.")
    return kinds


def open_stackexchange(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    site: str | None = None,
    sentences: bool = False,
    encoding: str = "utf-8",
    date_order: str | None = None,
) -> StackExchange:
    kinds = _find(inputs, out)
    by_path = {packed.path: kind for packed, kind in kinds.items()}
    sites = name_sites(by_path) if site is None else dict.fromkeys(by_path, site_in(site) or site.strip().lower())
    texts = [Input(packed, kind, sites[packed.path]) for packed, kind in kinds.items() if kind != "users"]
    # Archives keep the names that they were published under, and are slow to look into.
    loose = {packed.file: name for packed, kind, name in texts if kind != EXPORT and packed.member is None}
    refuse_copies(loose, lambda file: opening(file, by_path[file]))
    users_files = {
        name: [packed for packed, kind in kinds.items() if kind == "users" and sites.get(packed.path) == name]
        for name in sorted({text.site for text in texts})
    }
    several, lacking = len(users_files) > 1, [name for name, files in users_files.items() if not files]
    linked = several and not lacking
    if lacking and len(lacking) < len(users_files):
        _log.warning("%s has no Users.xml, so a person on several sites is a separate user on each.", lacking[0])
    users_files = users_files if linked else {}
    used = [text.packed for text in texts] + [packed for files in users_files.values() for packed in files]
    return StackExchange(
        inputs=texts,
        users_files=users_files,
        sentences=sentences,
        cells=Cells(encoding, date_order),
        files=sorted({packed.file for packed in used}, key=str),
        options={"site": site, "sentences": sentences, "encoding": encoding, "date_order": date_order},
        unit="Stack Exchange account, across sites" if linked else "account on one Stack Exchange site",
        not_covered=(_NO_ACCOUNT if linked else _SEVERAL_SITES,) if several else (),
    )
