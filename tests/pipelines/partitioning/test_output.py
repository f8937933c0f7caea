"""What a job says when its output folder already holds a dataset."""

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import READERS_VERSION, read_manifest, write_manifest
from pipelines.prepare import prepare

MAIL = "From: ann@example.com\n\nPaid.\n\nOn 4 Mar 2024 18:03 Una <una@example.net> {}\n\nI am overdrawn."


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_a_corrected_reader_is_named_only_if_an_earlier_one_made_a_different_dataset(save, tmp_path):
    out = UPath(tmp_path / "out")

    def mark_as_read_by(version):
        write_manifest(out, read_manifest(out).model_copy(update={"readers_version": version}))

    mail = save("1.eml", MAIL.format("said."))  # keeps Una's line, as an earlier reader did with "wrote"
    first = prepare("email", mail, out)["fingerprint"]
    mark_as_read_by(READERS_VERSION - 1)
    assert prepare("email", mail, out)["fingerprint"] == first

    save("1.eml", MAIL.format("wrote"))  # of the same size, so the job is the same
    mark_as_read_by(READERS_VERSION)
    with pytest.raises(DataError, match="made from other inputs or settings"):
        prepare("email", mail, out)

    mark_as_read_by(READERS_VERSION - 1)
    before = files(out)
    with pytest.raises(DataError, match=r"earlier version of usertune.*corrected reader is why.*--overwrite"):
        prepare("email", mail, out)
    assert files(out) == before
    assert prepare("email", mail, out, overwrite=True)["fingerprint"] != first
