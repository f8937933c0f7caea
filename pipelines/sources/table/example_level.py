"""Data without users, in which the privacy unit is the example: each is protected alone, as if it were a user."""

import hashlib

from pipelines.dataset.example import encode_feature, encode_structure, wrap_features
from pipelines.records.record import Dropped, Record

EXAMPLES_NOT_COVERED = (
    "The data was prepared without users, so each example is protected alone. "
    "A person who wrote several examples, or appears in several, is not protected as a whole.",
)


def with_example_as_user(result: Record | Dropped) -> Record | Dropped:
    """Returns the record with a hash of its content as its user id.

    The hash covers exactly what tells duplicates apart. Copies of an example thus share an id, and once duplicates are
    removed, each id has one example.
    """
    if isinstance(result, Dropped):
        return result
    content = wrap_features(encode_feature("text", result.text) + encode_structure(result))
    return result._replace(user=hashlib.sha256(content).hexdigest())
