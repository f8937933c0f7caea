"""Reads `generate --prompts FILE`: a prompt on each line, as plain text or as JSON."""

import json
import re

from upath import UPath

from trainer.errors import TrainingError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_JSON_EXAMPLE = '{"prompt": "Hello"}'
_LOOKS_LIKE_JSON = re.compile(r'\s*\{.*"prompt"\s*:')


def read_prompts(path: UPath) -> list[str]:
    """Returns the prompts in a UTF-8 file, whose name says whether it has JSON lines or text. Blank lines are skipped.

    A line of text loses the white space around it. A JSON line's `prompt` is kept as it is, and may be empty.
    """
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise TrainingError(f"{path}: --prompts takes no table. Save its prompts one to a line, in a .txt file.")
    parse = _prompt_in_json if suffix in _JSON_SUFFIXES else _prompt_in_text
    lines = enumerate(_lines_of(path), start=1)
    prompts = [parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise TrainingError(f"{path} has no prompts. Put one on each line.")
    return prompts


def _lines_of(path: UPath) -> list[str]:
    if not path.exists() or path.is_dir():
        raise TrainingError(f"{path} is not a file. --prompts takes a file of prompts, and --prompt takes a text.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            # Files that were joined end to end have a byte order mark wherever one began.
            lines = [line.removeprefix("\N{BYTE ORDER MARK}") for line in file]
    except UnicodeDecodeError:
        raise TrainingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise TrainingError(f"{path}, line {number} has a NUL byte. Save it as UTF-8 text, without those bytes.")
    return lines


def _prompt_in_text(line: str, place: str) -> str:
    if _LOOKS_LIKE_JSON.match(line):
        raise TrainingError(f"{place} looks like JSON. For JSON lines, end the file's name in .jsonl.")
    return line.strip()


def _prompt_in_json(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        raise TrainingError(f"{place} is not valid JSON. Put one object on each line, as in {_JSON_EXAMPLE}.") from None
    if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
        raise TrainingError(f'{place} has no text under "prompt". Put one object on each line, as in {_JSON_EXAMPLE}.')
    return row["prompt"]
