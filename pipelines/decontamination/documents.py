"""The documents that one worker holds, and its verdicts on them. Nothing here knows of Beam."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import Any

from pipelines.dataset.example import decode_example, wrap_features
from pipelines.decontamination.examples import Examples
from pipelines.decontamination.matching import THRESHOLD, Profile, Witness, profiles
from pipelines.decontamination.removals import (
    EXAMPLE_URL,
    EXCLUDED_DOMAIN,
    NEAR_DUPLICATE,
    NEAR_EXAMPLE,
    PASSAGE,
    Removal,
)
from pipelines.decontamination.urls import excluded_domain, normalise_url
from pipelines.partitioning.packing import Entry
from pipelines.records.record import DUPLICATE

_TEXT_RECORDED = 100
_STRONGEST_FIRST = (EXCLUDED_DOMAIN, EXAMPLE_URL, NEAR_EXAMPLE, PASSAGE, NEAR_DUPLICATE)


Accusation = tuple[Witness, list[int]]  # and the ids of those documents


def id_of(entry: Entry) -> int:
    """Half of the text's hash. Should two texts share it, the second is kept without being compared."""
    return int.from_bytes(entry[1][:8], "big")


def text_of(entry: Entry) -> str:
    return decode_example(wrap_features(entry[2][0][0])).text


def url_of(entry: Entry) -> str:
    return entry[2][2]


class Document:
    """One text, with all its copies."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry  # the copy to keep
        self.urls = [url_of(entry)]
        self.profile: Profile | None = None
        self._standing: tuple[int, int] = len(_STRONGEST_FIRST), 0
        self._verdict: dict[str, Any] | None = None

    def add_copy(self, entry: Entry) -> None:
        self.urls.append(url_of(entry))
        self.entry = min(self.entry, entry, key=lambda copy: (not url_of(copy), url_of(copy), copy))

    @functools.cached_property
    def pages(self) -> set[str]:
        return {normalise_url(url) for url in set(self.urls) if url}

    @property
    def stays(self) -> bool:
        return self._verdict is None

    def is_open_to(self, reason: str, witness: int) -> bool:
        """The strongest reason and then the lowest witness is recorded, in whatever order they come."""
        return (_STRONGEST_FIRST.index(reason), witness) < self._standing

    def remove(self, reason: str, witness: int, **evidence: Any) -> None:
        self._standing, self._verdict = (_STRONGEST_FIRST.index(reason), witness), {"reason": reason, **evidence}

    def removals(self) -> list[Removal]:
        """One for each copy that goes."""
        if self.stays and len(self.urls) == 1:
            return []
        urls, verdict = Counter(self.urls), self._verdict
        if verdict is None:
            urls[url_of(self.entry)] -= 1
            verdict = {"reason": DUPLICATE, "of": {"url": url_of(self.entry) or None}}
        which = {"hash": self.entry[1].hex(), "start": text_of(self.entry)[:_TEXT_RECORDED]}
        return [{"url": url or None, **which, **verdict} for url in urls.elements()]


class Documents:
    def __init__(self, entries: Iterable[Entry]) -> None:
        by_hash: dict[bytes, Document] = {}
        for entry in entries:
            if document := by_hash.get(entry[1]):
                document.add_copy(entry)
            else:
                by_hash[entry[1]] = Document(entry)
        self._all = [by_hash[digest] for digest in sorted(by_hash)]
        self._by_id = {id_of(document.entry): document for document in reversed(self._all)}

    def staying(self) -> list[Entry]:
        return [document.entry for document in self._all if document.stays]

    def removals(self) -> list[Removal]:
        return [removal for document in self._all for removal in document.removals()]

    def witness(self, id: int) -> Witness:
        entry = self._by_id[id].entry
        return Witness(id, text_of(entry), url_of(entry))

    def exclude(self, domains: Set[str]) -> None:
        """A text that any excluded page holds goes from every page."""
        for document in self._all if domains else ():
            if found := [domain for url in set(document.urls) if (domain := excluded_domain(url, domains))]:
                document.remove(EXCLUDED_DOMAIN, 0, domain=min(found))

    def compare_with_examples(self, accusations: Sequence[Accusation], examples: Examples) -> None:
        for witness, profile, accused in self._profiled(accusations, EXAMPLE_URL):
            page, of = witness.url and normalise_url(witness.url), examples.place(witness.id)
            for document, own in accused:
                if document.is_open_to(EXAMPLE_URL, witness.id) and page and page in document.pages:
                    document.remove(EXAMPLE_URL, witness.id, of=of)
                if document.is_open_to(NEAR_EXAMPLE, witness.id) and (share := own.similarity(profile)) > THRESHOLD:
                    document.remove(NEAR_EXAMPLE, witness.id, of=of, similarity=round(share, 4))
                if document.is_open_to(PASSAGE, witness.id) and (words := own.passage(profile)):
                    document.remove(PASSAGE, witness.id, of=of, words=words)

    def compare_with_documents(self, accusations: Sequence[Accusation]) -> None:
        for witness, profile, accused in self._profiled(accusations, NEAR_DUPLICATE):
            of = {"url": witness.url or None, "start": witness.text[:_TEXT_RECORDED]}
            for document, own in accused:
                if document.is_open_to(NEAR_DUPLICATE, witness.id) and (share := own.similarity(profile)) > THRESHOLD:
                    document.remove(NEAR_DUPLICATE, witness.id, of=of, similarity=round(share, 4))

    def _profiled(
        self, accusations: Sequence[Accusation], strongest: str
    ) -> Iterable[tuple[Witness, Profile, list[tuple[Document, Profile]]]]:
        """Leaves out the pairs that could change no verdict, and hashes the rest together."""
        cases = []
        for witness, ids in accusations:
            accused = [self._by_id[id] for id in ids]
            if accused := [document for document in accused if document.is_open_to(strongest, witness.id)]:
                cases.append((witness, accused))
        new = list({document: None for _, accused in cases for document in accused if document.profile is None})
        for document, profile in zip(new, profiles([text_of(document.entry) for document in new]), strict=True):
            document.profile = profile
        for (witness, accused), profile in zip(cases, profiles([witness.text for witness, _ in cases]), strict=True):
            yield witness, profile, [(document, document.profile) for document in accused if document.profile]
