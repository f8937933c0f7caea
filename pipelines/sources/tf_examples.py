"""What `tfds` and `grouper` share: taking an owner and a text from the features of a `tf.Example`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.formats.cells import BadFile, BadRow, Cells
from pipelines.formats.fields import Field, matching, missing_field
from pipelines.formats.tfrecords import Values
from pipelines.records.domains import domain_named, registered_domain
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.inheritance import inherited, manifests_beside
from pipelines.records.record import NO_OWNER, Dropped, Record, Source, malformed, record

Features = Mapping[str, Values]

_FEATURE_WITHIN_EXAMPLES = 10_000
_LONGEST_ID = 2_048
_EXACT_IN_A_FLOAT32 = 2**24
_SPLITS = {"train": "train", "validation": "validation", "valid": "validation", "val": "validation"}
_SPLITS |= {"dev": "validation", "heldout": "validation", "test": "test"}


class BadFeature(ValueError):
    """The example is malformed, and this says how."""


class Lookup:
    """Finds the wanted features in one file's examples, and refuses a file whose first examples all lack one."""

    def __init__(self, file: UPath, fields: Sequence[Field]) -> None:
        self._file, self._unseen = file, list(fields)
        self._names: dict[str, None] = {}
        self._examples = 0

    def see(self, features: Features) -> None:
        if self._unseen:
            self._names.update(dict.fromkeys(sorted(features)))
            self._unseen = [field for field in self._unseen if _key(features, field) is None]
            self._examples += 1
            if self._examples == _FEATURE_WITHIN_EXAMPLES:
                self.finish()

    def finish(self) -> None:
        if self._examples and self._unseen:
            raise missing_field(self._file, self._unseen[0], self._names)


@dataclass(frozen=True, kw_only=True)
class ExampleSource(Source):
    user_field: Field | None
    text_field: Field
    date_field: Field | None
    url_field: Field | None
    by_domain: bool
    cells: Cells

    @classmethod
    def from_options(
        cls,
        files: Sequence[UPath],
        options: dict[str, Any],
        ungrouped_unit: str | None,
        not_covered: Sequence[str] = (),
    ) -> Self:
        """`ungrouped_unit` is the unit when no feature names the owner."""
        user, date, url, unit = (options[name] for name in ("user_field", "date_field", "url_field", "unit"))
        if options["by_domain"]:
            if user is None:
                raise DataError("--by-domain needs --user-field, the feature that holds each example's URL.")
            url = user if url is None else url
        if unit is None and user is not None:
            unit = "registered domain" if options["by_domain"] else f"value of the feature {user!r}"
        if unit is not None and not unit.strip():
            raise DataError('--unit is empty. Say what one user is, as in --unit "customer account".')
        for file in files if options["keep_splits"] else ():
            named_split(file)
        earlier = inherited(manifest for _, manifest in manifests_beside(files))
        return cls(
            files=files,
            options=options,
            unit=ungrouped_unit if unit is None else unit.strip(),
            not_covered=tuple(dict.fromkeys([*not_covered, *earlier])),
            user_field=None if user is None else _field(user, "--user-field"),
            text_field=_field(options["text_field"], "--text-field"),
            date_field=None if date is None else _field(date, "--date-field"),
            url_field=None if url is None else _field(url, "--url-field"),
            by_domain=options["by_domain"],
            comes_split=options["keep_splits"],
            cells=Cells("utf-8", options["date_order"]),
        )

    def lookup(self, file: UPath) -> Lookup:
        fields = (self.text_field, self.user_field, self.date_field, self.url_field)
        return Lookup(file, [field for field in fields if field])

    def owner(self, file: UPath, number: int, features: Features) -> str | None:
        """Raises BadFeature."""
        try:
            owners = {self._owner(value) for value in _values(features, self.user_field)} - {None}
        except AmbiguousId as error:
            raise DataError(f"{file}, record {number}: {error}. Write the ids as text or as integers.") from None
        if len(owners) > 1:
            raise BadFeature("it names several owners")
        return owners.pop() if owners else None

    def _owner(self, value: bytes | int | float) -> str | None:
        if isinstance(value, float) and abs(value) >= _EXACT_IN_A_FLOAT32:
            raise AmbiguousId(f"the user id {value:.0f} was stored as a float32 and has lost digits")
        spelling = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        if self.by_domain:
            return registered_domain(spelling)
        if len(spelling) > _LONGEST_ID:
            raise BadFeature(f"the user id is longer than {_LONGEST_ID:,} characters")
        return normalise_id(spelling)

    def result(
        self, file: UPath, number: int, user: str | None, features: Features, split: str | None
    ) -> Record | Dropped:
        if user is None and self.unit is not None:
            return Dropped(NO_OWNER)
        try:
            text, url = _text(features, self.text_field), _text(features, self.url_field)
            when, *_ = _values(features, self.date_field) or [b""]
            spelling = when.decode() if isinstance(when, bytes) else str(when)
            date = self.cells.date(self.date_field, [spelling]) if self.date_field and when else None
            return record(user, text, date=date, url=url.strip(), split=split)
        except UnicodeError:
            return malformed(number, "not valid UTF-8 text")
        except (BadFeature, BadRow) as error:
            return malformed(number, str(error))
        except BadFile as error:
            raise DataError(f"{file}, record {number}: {error}") from None

    def split_of(self, file: UPath) -> str | None:
        return named_split(file) if self.comes_split else None

    def users_named(self, spelling: str) -> list[str]:
        return [domain_named(spelling)] if self.by_domain else list(super().users_named(spelling))


def named_split(file: UPath) -> str:
    """By the last such word in the file's name or, failing that, by its folder's name."""
    words = [file.parent.name.lower(), *re.findall(r"[a-z]+", file.name.lower())]
    if split := next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None):
        return split
    raise DataError(f"Cannot tell from its name whether {file} is train, validation or test. Leave out --keep-splits.")


def _field(name: str, option: str) -> Field:
    if not name.strip():
        raise DataError(f"{option} needs the name of a feature.")
    return Field(name, option)


def _key(features: Features, field: Field) -> str | None:
    """TFDS joins the names of nested features with slashes. Dots will do too, as in a table."""
    if field.name in features:
        return field.name
    names = sorted(features)
    places = matching(Field(field.name.replace("/", "."), field.option), [name.replace("/", ".") for name in names])
    if len(places) > 1:
        raise DataError(f"{field.option} {quoted(field.name)} fits several features. Spell the one you mean exactly.")
    return names[places[0]] if places else None


def _values(features: Features, field: Field | None) -> Values:
    key = _key(features, field) if field else None
    return [] if key is None else features[key]


def _text(features: Features, field: Field | None) -> str:
    """A sequence of texts becomes their paragraphs."""
    values = _values(features, field)
    texts = [value.decode() for value in values if isinstance(value, bytes)]
    if field and len(texts) < len(values):
        raise BadFeature(f"{field.name!r} holds numbers, not text")
    return "\n\n".join(texts)
