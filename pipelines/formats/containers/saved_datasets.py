"""Picks the data out of the folders that Hugging Face's `save_to_disk` writes.

A `Dataset` is a folder whose state.json lists its Arrow files. The library later writes the results of `map` and
`filter` beside them, also as Arrow files, and those are not part of it. A `DatasetDict` has such a folder per split.

Columns are read as Parquet's are. So a `ClassLabel` is its number, and not its name.
"""

import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, Field
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable

_STATE_FILE = "state.json"
_INFO_FILE = "dataset_info.json"
_SPLITS_FILE = "dataset_dict.json"
_log = logging.getLogger("usertune.prepare")


class _DataFile(BaseModel):
    filename: str


class _State(BaseModel):
    data_files: list[_DataFile] = Field(alias="_data_files")


class _Splits(BaseModel):
    splits: list[str]


class SavedDatasetFiles(NamedTuple):
    """The files of saved datasets that hold none of their rows."""

    metadata: set[UPath]
    leftovers: set[UPath]  # Arrow files that state.json does not list


def sort_out_saved_datasets(files: Sequence[UPath]) -> SavedDatasetFiles:
    """Finds the saved datasets among the files. Raises DataError if one lacks a file or a split."""
    all_files = set(files)
    folders = {file.parent for file in files if file.name == _STATE_FILE and file.with_name(_INFO_FILE) in all_files}
    metadata = {folder / name for folder in folders for name in (_STATE_FILE, _INFO_FILE)}
    data_files = {file for folder in folders for file in _list_data_files(folder)}
    for file in files:
        if file.name == _SPLITS_FILE:
            _check_splits(file, folders)
            metadata.add(file)
    arrow_files = {file for file in files if file.name.endswith(".arrow") and file.parent in folders}
    return SavedDatasetFiles(metadata, arrow_files - data_files)


def _list_data_files(folder: UPath) -> list[UPath]:
    try:
        state = _State.model_validate(json.loads((folder / _STATE_FILE).read_bytes()))
    except ValueError:
        raise _incomplete_error(folder / _STATE_FILE, "is damaged") from None
    files = [folder / entry.filename for entry in state.data_files]
    for file in files:
        if not file.is_file():
            raise _incomplete_error(file, "is missing")
    return files


def _check_splits(splits_file: UPath, saved_folders: set[UPath]) -> None:
    """Raises DataError if a split is missing, and warns that several splits are not kept apart."""
    folder = splits_file.parent
    try:
        splits = _Splits.model_validate(json.loads(splits_file.read_bytes())).splits
    except ValueError:
        raise _incomplete_error(splits_file, "is damaged") from None
    for split in splits:
        if folder / split not in saved_folders:
            raise _incomplete_error(folder / split, "is missing or incomplete")
    if len(splits) > 1:
        _log.warning(
            "Warning: the splits of %s (%s) are read together and divided anew. To read only one, give its folder.",
            printable(str(folder)),
            printable(", ".join(splits)),
        )


def _incomplete_error(path: UPath, problem: str) -> DataError:
    return DataError(f"{printable(str(path))} {problem}. Copy the whole folder again, or repeat `save_to_disk`.")
