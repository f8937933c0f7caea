"""Finds the files that the released version wrote, and copies them to where a test may change them.

`v1/files/` holds them, with a placeholder for the folder that they were made in. `v1/results.json` holds what that
version printed for some commands on them, and `v1/interface.json` lists what it offered. Never make them again to get
a test to pass: users have files like these. A later release adds a folder of its own beside `v1/`.
"""

import contextlib
import hashlib
import io
import json
import shlex
import shutil
from pathlib import Path

from usertune.cli import main

V1 = Path(__file__).parent / "v1"
PLACEHOLDER = "@ROOT@"


def copy_to(folder):
    shutil.copytree(V1 / "files", folder)
    relocate(folder, PLACEHOLDER, str(folder))
    return folder


def relocate(folder, old, new):
    """Replaces a path in the text files under `folder`, and updates the two kinds of hash that cover paths."""
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jsonl"), *folder.rglob("*.txt")]:
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    for path in folder.rglob("manifest.json"):
        _update_checksum(path)
    for path in folder.rglob("private/key"):
        _update_seal(path)


def _update_checksum(path):
    """Computes a manifest's checksum as the released version does."""
    fields = read_json(path)
    del fields["checksum"]
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(fields | {"checksum": checksum}, indent=2) + "\n")


def _update_seal(path):
    """Ties an unfinished run's key to its run.json, as the released version does."""
    content = read_json(path)
    seal = hashlib.blake2b(key=bytes.fromhex(content["key"]), digest_size=32)
    for part in (b"seal", json.dumps(read_json(path.with_name("run.json")), sort_keys=True).encode()):
        seal.update(len(part).to_bytes(4, "little") + part)
    path.write_text(json.dumps(content | {"seal": seal.hexdigest()}))


def run(command):
    """Runs `usertune COMMAND --json` in this process, and returns what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*shlex.split(command), "--json"])
    assert status == 0, f"`usertune {command}` exited with {status}"
    return json.loads(printed.getvalue())


def read_json(path):
    return json.loads(Path(path).read_bytes())


def contents(folder):
    """Returns the bytes of each file under a folder, by its relative name."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
