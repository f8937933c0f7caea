import io
import zipfile

import openpyxl
import pytest
from upath import UPath


def test_a_workbook_in_an_archive_in_a_bucket_is_read_and_a_refusal_is_not_called_damage(store, read):
    book = openpyxl.Workbook()
    book.active.append(["user", "text"])
    book.active.append([17, "one"])
    book.save(workbook := io.BytesIO())
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.xlsx", workbook.getvalue())
        archive.writestr("more/b.csv", "user,text\nann,two\n")
    for name in ("in/export.zip", "refused.zip", "refused.xlsx"):
        UPath(f"gs://bucket/{name}").write_bytes(content.getvalue())
    assert [record.user for record in read("table", "gs://bucket/in")] == ["17", "ann"]
    store.refusals = {"read": (403, "Not now.")}
    for name in ("refused.zip", "refused.xlsx"):
        with pytest.raises(OSError, match="Not now"):
            read("table", f"gs://bucket/{name}")
