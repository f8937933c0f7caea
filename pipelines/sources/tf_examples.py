"""What `tfds` and `grouper` share: taking an owner and a text from the features of a `tf.Example`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.formats.cells import BadFile, BadRow, CellReader
from pipelines.formats.fields import Field, matching_indices, missing_field_error
from pipelines.formats.tfrecords import FeatureValues
from pipelines.records.domains import parse_excluded_domain, registered_domain
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.inheritance import collect_not_covered, manifests_beside
from pipelines.records.record import NO_OWNER, Dropped, Record, Source, make_record, malformed

Features = Mapping[str, FeatureValues]  # one tf.Example: each feature's values, by the feature's name

_MAX_EXAMPLES_SEARCHED = 10_000  # for a wanted feature, before the file is refused
_MAX_ID_LENGTH = 2_048
_FLOAT32_EXACT_LIMIT = 2**24  # from here on, several whole numbers round to one float32
_SPLIT_BY_WORD = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "heldout": "validation",
    "test": "test",
}


class BadFeature(ValueError):
    """Raised for a malformed example, which is then dropped. The message says what is wrong with it."""


class FeatureCheck:
    """Refuses a file in which a wanted feature is missing from all of the first examples."""

    def __init__(self, file: UPath, fields: Sequence[Field]) -> None:
        self._file = file
        self._unseen_fields = list(fields)
        self._seen_names: dict[str, None] = {}  # an ordered set, for the error message
        self._examples_seen = 0

    def observe(self, features: Features) -> None:
        """Notes the features of the file's next example, and raises if the search has gone on for too long."""
        if not self._unseen_fields:
            return
        self._seen_names.update(dict.fromkeys(sorted(features)))
        self._unseen_fields = [field for field in self._unseen_fields if _feature_name(features, field) is None]
        self._examples_seen += 1
        if self._examples_seen == _MAX_EXAMPLES_SEARCHED:
            self.finish()

    def finish(self) -> None:
        """Raises DataError if there were examples, and some wanted feature was in none of them."""
        if self._examples_seen and self._unseen_fields:
            raise missing_field_error(self._file, self._unseen_fields[0], self._seen_names)


@dataclass(frozen=True, kw_only=True)
class TfExampleSource(Source):
    """The base of the sources whose records are `tf.Example`s with features that the options name."""

    user_field: Field | None
    text_field: Field
    date_field: Field | None
    url_field: Field | None
    by_domain: bool  # the user field holds a URL, and the user is its registered domain
    cells: CellReader  # parses the dates

    @classmethod
    def from_options(
        cls,
        files: Sequence[UPath],
        options: dict[str, Any],
        fallback_privacy_unit: str | None,
        not_covered: Sequence[str] = (),
    ) -> Self:
        """Returns the source that `options`, the keywords of `open_tfds` or `open_grouper`, describe.

        `fallback_privacy_unit` applies if the options name neither a user field nor a privacy unit. If the files
        are shards of a usertune dataset, what that dataset does not cover is added to `not_covered`.
        """
        user_feature = options["user_field"]
        url_feature = options["url_field"]
        if options["by_domain"]:
            if user_feature is None:
                raise DataError("--by-domain needs --user-field, the feature that holds each example's URL.")
            if url_feature is None:
                url_feature = user_feature
        privacy_unit = _privacy_unit(options, fallback_privacy_unit)
        if options["keep_splits"]:
            for file in files:
                split_from_name(file)  # so that a name without a split fails before the job starts
        inherited_not_covered = collect_not_covered(manifest for _, manifest in manifests_beside(files))
        return cls(
            files=files,
            options=options,
            unit=privacy_unit,
            not_covered=tuple(dict.fromkeys([*not_covered, *inherited_not_covered])),
            user_field=_field_if_named(user_feature, "--user-field"),
            text_field=_named_field(options["text_field"], "--text-field"),
            date_field=_field_if_named(options["date_field"], "--date-field"),
            url_field=_field_if_named(url_feature, "--url-field"),
            by_domain=options["by_domain"],
            comes_split=options["keep_splits"],
            cells=CellReader("utf-8", options["date_order"]),
        )

    def start_feature_check(self, file: UPath) -> FeatureCheck:
        """Returns a new check that the file has every feature that the options name."""
        fields = (self.text_field, self.user_field, self.date_field, self.url_field)
        return FeatureCheck(file, [field for field in fields if field])

    def find_owner(self, file: UPath, number: int, features: Features) -> str | None:
        """Returns the user whom the example names, or None if it names nobody.

        Raises BadFeature if it names several, or if an id is too long. `number` is the record's place in the file.
        """
        try:
            owners = {self._user_id(value) for value in _feature_values(features, self.user_field)} - {None}
        except AmbiguousId as error:
            raise DataError(f"{file}, record {number}: {error}. Write the ids as text or as integers.") from None
        if len(owners) > 1:
            raise BadFeature("it names several owners")
        return owners.pop() if owners else None

    def _user_id(self, value: bytes | int | float) -> str | None:
        """Returns the normalised id, or the registered domain, that one value of the user field stands for."""
        if isinstance(value, float) and abs(value) >= _FLOAT32_EXACT_LIMIT:
            raise AmbiguousId(f"the user id {value:.0f} was stored as a float32 and has lost digits")
        spelling = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        if self.by_domain:
            return registered_domain(spelling)
        if len(spelling) > _MAX_ID_LENGTH:
            raise BadFeature(f"the user id is longer than {_MAX_ID_LENGTH:,} characters")
        return normalise_id(spelling)

    def to_record(
        self, file: UPath, number: int, user: str | None, features: Features, split: str | None
    ) -> Record | Dropped:
        """Returns the example as a record of `user`, or why it is dropped. Only a public corpus needs no user."""
        if user is None and self.unit is not None:
            return Dropped(NO_OWNER)
        try:
            text = _feature_text(features, self.text_field)
            url = _feature_text(features, self.url_field)
            return make_record(user, text, date=self._date(features), url=url.strip(), split=split)
        except UnicodeError:
            return malformed(number, "not valid UTF-8 text")
        except (BadFeature, BadRow) as error:
            return malformed(number, str(error))
        except BadFile as error:
            raise DataError(f"{file}, record {number}: {error}") from None

    def _date(self, features: Features) -> datetime | None:
        """Returns the date in the first value of the date field. An empty value or a 0 means no date."""
        values = _feature_values(features, self.date_field)
        if not self.date_field or not values or not values[0]:
            return None
        value = values[0]
        spelling = value.decode() if isinstance(value, bytes) else str(value)
        return self.cells.date(self.date_field, [spelling])

    def split_of(self, file: UPath) -> str | None:
        """Returns the split of the file's records, or None if the input's splits are not kept."""
        return split_from_name(file) if self.comes_split else None

    def users_named(self, spelling: str) -> list[str]:
        """Returns the users that a line of --exclude-users means: a domain with --by-domain, and otherwise an id."""
        if self.by_domain:
            return [parse_excluded_domain(spelling)]
        return list(super().users_named(spelling))


def split_from_name(file: UPath) -> str:
    """Returns the split that the last word such as `train` or `dev` in the file's name gives, or else its folder."""
    words = [file.parent.name.lower(), *re.findall(r"[a-z]+", file.name.lower())]
    for word in reversed(words):
        if word in _SPLIT_BY_WORD:
            return _SPLIT_BY_WORD[word]
    raise DataError(f"Cannot tell from its name whether {file} is train, validation or test. Leave out --keep-splits.")


def _privacy_unit(options: Mapping[str, Any], fallback: str | None) -> str | None:
    """Returns what one user is, in words: what --unit says, or else what the user field implies."""
    if options["unit"] is not None:
        if not options["unit"].strip():
            raise DataError('--unit is empty. Say what one user is, as in --unit "customer account".')
        return options["unit"].strip()
    if options["user_field"] is None:
        return fallback
    if options["by_domain"]:
        return "registered domain"
    return f"value of the feature {options['user_field']!r}"


def _named_field(name: str, option: str) -> Field:
    if not name.strip():
        raise DataError(f"{option} needs the name of a feature.")
    return Field(name, option)


def _field_if_named(name: str | None, option: str) -> Field | None:
    return None if name is None else _named_field(name, option)


def _feature_name(features: Features, field: Field) -> str | None:
    """Returns the name of the feature that matches the field, or None if there is none.

    TFDS joins the names of nested features with slashes. The field may use dots instead, as it would for a table.
    """
    if field.name in features:
        return field.name
    names = sorted(features)
    dotted_field = Field(field.name.replace("/", "."), field.option)
    indices = matching_indices(dotted_field, [name.replace("/", ".") for name in names])
    if len(indices) > 1:
        raise DataError(f"{field.option} {quoted(field.name)} fits several features. Spell the one you mean exactly.")
    return names[indices[0]] if indices else None


def _feature_values(features: Features, field: Field | None) -> FeatureValues:
    """Returns the values of the field's feature, which are none if there is no field or no such feature."""
    name = _feature_name(features, field) if field else None
    return [] if name is None else features[name]


def _feature_text(features: Features, field: Field | None) -> str:
    """Returns the feature's text. If it holds several texts, each becomes a paragraph."""
    values = _feature_values(features, field)
    texts = [value.decode() for value in values if isinstance(value, bytes)]
    if field and len(texts) < len(values):
        raise BadFeature(f"{field.name!r} holds numbers, not text")
    return "\n\n".join(texts)
