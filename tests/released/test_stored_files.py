"""The stored files say nothing about the machine that made them."""

import re

import pytest
import zstandard

from tests.released import stored

# Two names after a slash that follows no name, placeholder or URL scheme.
ABSOLUTE_PATH = re.compile(rb"(?:(?<![\w.@/:])|(?<=file://))/[a-z][\w.-]+/[\w.-]+", re.IGNORECASE)
ZSTANDARD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")


def absolute_paths_in(content):
    """It also looks inside Zstandard frames, in which Orbax keeps a checkpoint's names."""
    found = ABSOLUTE_PATH.findall(content)
    for frame in ZSTANDARD_FRAME.finditer(content):
        try:
            found += absolute_paths_in(
                zstandard.ZstdDecompressor().decompressobj().decompress(content[frame.start() :])
            )
        except zstandard.ZstdError:  # A frame within a frame is found once the outer one is unpacked.
            continue
    return found


def test_no_stored_file_holds_an_absolute_path():
    found = {name: absolute_paths_in(content) for name, content in stored.contents(stored.V1).items()}
    assert {name: paths for name, paths in found.items() if paths} == {}


@pytest.mark.parametrize("pack", [bytes, zstandard.compress])
@pytest.mark.parametrize("text", [b'{"data": "/home/someone"}', b"Saved to file:///home/someone "])
def test_an_absolute_path_would_be_found(pack, text):
    assert b"/home/someone" in absolute_paths_in(b"\0" + pack(text * 20) + b"\0")
