"""The documents of one partition, and the decision to keep or remove each. Nothing here depends on Beam."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from pipelines.dataset.example import decode_example, wrap_features
from pipelines.decontamination.examples import FineTuningExamples
from pipelines.decontamination.matching import SIMILARITY_THRESHOLD, QueryText, TextProfile, profile_texts
from pipelines.decontamination.removals import (
    EXCLUDED_DOMAIN,
    NEAR_DUPLICATE,
    NEAR_DUPLICATE_OF_EXAMPLE,
    PASSAGE_OF_EXAMPLE,
    URL_OF_EXAMPLE,
    Removal,
)
from pipelines.decontamination.urls import find_excluded_domain, normalise_url
from pipelines.partitioning.packing import BlockEntry
from pipelines.records.record import DUPLICATE

_EXCERPT_CHARACTERS = 100  # how much of a text's start goes into the record of removals
_REASONS_STRONGEST_FIRST = (
    EXCLUDED_DOMAIN,
    URL_OF_EXAMPLE,
    NEAR_DUPLICATE_OF_EXAMPLE,
    PASSAGE_OF_EXAMPLE,
    NEAR_DUPLICATE,
)

QueryCandidates = tuple[QueryText, list[int]]  # a query, and the ids of the documents that share a key with it


def hash_of(entry: BlockEntry) -> bytes:
    """Returns the hash of a document's text, which a public corpus has in place of a user's hash."""
    _, text_hash, _ = entry
    return text_hash


def id_of(entry: BlockEntry) -> int:
    """Returns a document's id: the first half of its hash.

    Should two texts share an id, the one with the higher hash is kept without being compared.
    """
    return int.from_bytes(hash_of(entry)[:8], "big")


def features_of(entry: BlockEntry) -> bytes:
    """Returns the encoded features of a document, which is a record with one example."""
    _, _, (examples, _, _, _) = entry
    return examples[0]


def text_of(entry: BlockEntry) -> str:
    """Decodes a document's text."""
    return decode_example(wrap_features(features_of(entry))).text


def url_of(entry: BlockEntry) -> str:
    """Returns a document's URL, or "" if it has none."""
    _, _, (_, _, url, _) = entry
    return url


class Document:
    """One text of the corpus, with all its exact copies, and the reason to remove it once one is found."""

    def __init__(self, entry: BlockEntry) -> None:
        self.entry = entry  # the copy to keep
        self.urls = [url_of(entry)]  # one for each copy
        self.profile: TextProfile | None = None  # made when the document is first compared
        self._verdict: dict[str, Any] | None = None  # the reason to remove it, and the evidence
        # The verdict's reason, as a position in _REASONS_STRONGEST_FIRST, and its query's id. A lower rank wins.
        self._verdict_rank: tuple[int, int] = len(_REASONS_STRONGEST_FIRST), 0

    def add_copy(self, entry: BlockEntry) -> None:
        """Adds another copy of the text. The copy to keep is the one whose URL sorts first, if any has a URL."""
        self.urls.append(url_of(entry))
        self.entry = min(self.entry, entry, key=lambda copy: (not url_of(copy), url_of(copy), copy))

    @functools.cached_property
    def normalised_urls(self) -> set[str]:
        """The normalised URLs of all the copies."""
        return {normalise_url(url) for url in set(self.urls) if url}

    @property
    def is_kept(self) -> bool:
        """Whether no reason to remove the text has been found so far."""
        return self._verdict is None

    def would_change_verdict(self, reason: str, query_id: int) -> bool:
        """Returns whether a match with this query, for this reason, would replace the verdict so far.

        The strongest reason wins, and then the lowest query id, so the order of the comparisons does not matter.
        """
        return (_REASONS_STRONGEST_FIRST.index(reason), query_id) < self._verdict_rank

    def remove(self, reason: str, query_id: int, **evidence: Any) -> None:
        """Marks the text for removal, replacing any earlier verdict. `evidence` goes into the record of removals."""
        self._verdict_rank = _REASONS_STRONGEST_FIRST.index(reason), query_id
        self._verdict = {"reason": reason, **evidence}

    def list_removals(self) -> list[Removal]:
        """Returns a removal for each copy that is dropped: all of them, or all but one if the text is kept."""
        if self.is_kept and len(self.urls) == 1:
            return []
        removed_urls = Counter(self.urls)
        verdict = self._verdict
        if verdict is None:
            kept_url = url_of(self.entry)
            removed_urls[kept_url] -= 1
            verdict = {"reason": DUPLICATE, "of": {"url": kept_url or None}}
        identity = {"hash": hash_of(self.entry).hex(), "start": text_of(self.entry)[:_EXCERPT_CHARACTERS]}
        return [{"url": url or None, **identity, **verdict} for url in removed_urls.elements()]


class DocumentPartition:
    """The documents that one worker holds in memory, with exact copies merged."""

    def __init__(self, entries: Iterable[BlockEntry]) -> None:
        by_hash: dict[bytes, Document] = {}
        for entry in entries:
            text_hash = hash_of(entry)
            if text_hash in by_hash:
                by_hash[text_hash].add_copy(entry)
            else:
                by_hash[text_hash] = Document(entry)
        self._documents = [by_hash[text_hash] for text_hash in sorted(by_hash)]
        # In reverse, so that an id shared by two texts finds the one with the lower hash.
        self._by_id = {id_of(document.entry): document for document in reversed(self._documents)}

    def list_kept(self) -> list[BlockEntry]:
        """Returns one copy of each text that has not been removed, in order of hash."""
        return [document.entry for document in self._documents if document.is_kept]

    def list_removals(self) -> list[Removal]:
        """Returns a removal for each copy that is dropped."""
        removals = []
        for document in self._documents:
            removals += document.list_removals()
        return removals

    def as_query(self, document_id: int) -> QueryText:
        """Returns a document as a query, for other documents to be compared with."""
        entry = self._by_id[document_id].entry
        return QueryText(document_id, text_of(entry), url_of(entry))

    def exclude_domains(self, domains: Set[str]) -> None:
        """Removes each text that has a copy in one of the domains, and with it all its other copies."""
        if not domains:
            return
        for document in self._documents:
            domain_by_url = (find_excluded_domain(url, domains) for url in set(document.urls))
            matched = [domain for domain in domain_by_url if domain]
            if matched:
                document.remove(EXCLUDED_DOMAIN, 0, domain=min(matched))

    def compare_with_examples(self, candidates: Sequence[QueryCandidates], examples: FineTuningExamples) -> None:
        """Removes each candidate that has its example's URL, is a near-duplicate of it, or shares a passage with it."""
        for query, query_profile, documents in self._prepare_comparisons(candidates, URL_OF_EXAMPLE):
            query_url = normalise_url(query.url) if query.url else ""
            location = examples.describe_location(query.id)
            for document, profile in documents:
                may_match_url = query_url and document.would_change_verdict(URL_OF_EXAMPLE, query.id)
                if may_match_url and query_url in document.normalised_urls:
                    document.remove(URL_OF_EXAMPLE, query.id, of=location)
                if document.would_change_verdict(NEAR_DUPLICATE_OF_EXAMPLE, query.id):
                    similarity = profile.similarity(query_profile)
                    if similarity > SIMILARITY_THRESHOLD:
                        rounded = round(similarity, 4)
                        document.remove(NEAR_DUPLICATE_OF_EXAMPLE, query.id, of=location, similarity=rounded)
                if document.would_change_verdict(PASSAGE_OF_EXAMPLE, query.id):
                    shared_words = profile.count_passage_words(query_profile)
                    if shared_words:
                        document.remove(PASSAGE_OF_EXAMPLE, query.id, of=location, words=shared_words)

    def compare_with_documents(self, candidates: Sequence[QueryCandidates]) -> None:
        """Removes each candidate that is a near-duplicate of its query, which is another document."""
        for query, query_profile, documents in self._prepare_comparisons(candidates, NEAR_DUPLICATE):
            other_document = {"url": query.url or None, "start": query.text[:_EXCERPT_CHARACTERS]}
            for document, profile in documents:
                if document.would_change_verdict(NEAR_DUPLICATE, query.id):
                    similarity = profile.similarity(query_profile)
                    if similarity > SIMILARITY_THRESHOLD:
                        document.remove(NEAR_DUPLICATE, query.id, of=other_document, similarity=round(similarity, 4))

    def _prepare_comparisons(
        self, candidates: Sequence[QueryCandidates], strongest_reason: str
    ) -> Iterator[tuple[QueryText, TextProfile, list[tuple[Document, TextProfile]]]]:
        """Yields each query, its profile, and its candidate documents with their profiles.

        It leaves out the pairs in which even `strongest_reason` would change no verdict, and profiles the remaining
        texts in batches, which is faster than one by one.
        """
        comparisons = []
        unprofiled: dict[Document, None] = {}  # an ordered set
        for query, document_ids in candidates:
            documents = [self._by_id[document_id] for document_id in document_ids]
            undecided = [
                document for document in documents if document.would_change_verdict(strongest_reason, query.id)
            ]
            if undecided:
                comparisons.append((query, undecided))
                unprofiled.update((document, None) for document in undecided if document.profile is None)

        document_profiles = profile_texts([text_of(document.entry) for document in unprofiled])
        for document, profile in zip(unprofiled, document_profiles, strict=True):
            document.profile = profile
        query_profiles = profile_texts([query.text for query, _ in comparisons])
        for (query, documents), query_profile in zip(comparisons, query_profiles, strict=True):
            yield query, query_profile, [(document, document.profile) for document in documents if document.profile]
