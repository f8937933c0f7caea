import io
import random
import re
import zipfile
from datetime import UTC, date, datetime

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from pipelines.dataset import DataError
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from pipelines.records.record import Dropped

HEADER = ["user", "text"]


def workbook(sheets, hidden=(), epoch=None):
    """Returns an .xlsx file with these rows: a list for one sheet, or lists by the sheets' names."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.epoch = epoch or book.epoch
    for name, rows in (sheets if isinstance(sheets, dict) else {"Sheet1": sheets}).items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def edited(content, edit, member="xl/worksheets/sheet1.xml"):
    """Returns the workbook with one member's XML changed, or left out if `edit` returns None."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            data = edit(old.read(name).decode()) if name == member else old.read(name)
            if data is not None:
                new.writestr(name, data)
    return buffer.getvalue()


def with_number(spelling):
    """Returns a workbook whose one id is a number, spelled in the XML as given."""
    return edited(workbook([HEADER, [777, "one"]]), lambda xml: xml.replace("<v>777</v>", f"<v>{spelling}</v>"))


def pairs(results):
    return [result.reason if isinstance(result, Dropped) else (result.user, result.text) for result in results]


def test_a_workbook_gives_the_dataset_of_the_same_rows_in_a_csv_and_is_rebuilt(save, tmp_path):
    header = ["user", "text", "sent", "label"]
    sheets = {
        "March 1.csv": [header, [17, "é\none", datetime(2024, 3, 1, 9, 30), True]],
        "Empty": [],
        "April": [header[::-1], [2.0, date(2024, 4, 2), 42, "Ann"], [0.5, None, "no owner", None]],
    }
    text = 'user,text,sent,label\n17,"é\none",2024-03-01 09:30,TRUE\nann,42,2024-04-02,2\n,no owner,,0.5\n'
    options = {"date_field": "sent", "label_field": "label"}
    result = prepare("table", save("a.xlsx", workbook(sheets)), tmp_path / "out", **options)
    assert result["fingerprint"] == prepare("table", save("a.csv", text), tmp_path / "csv", **options)["fingerprint"]
    assert (result["read"], result["kept"], result["dropped"]) == (3, 2, {"no_owner": 1})
    assert rebuild(tmp_path / "out")["identical"]


@pytest.mark.parametrize(
    ("spelling", "user"),
    [("17", "17"), ("17.0", "17"), ("1.7E1", "17"), ("1E+14", "100000000000000"), ("999999999999999", "9" * 15)],
)
def test_an_id_is_one_user_as_a_number_and_as_text(read, save, spelling, user):
    files = save("a.xlsx", with_number(spelling)), save("b.xlsx", workbook([HEADER, [f"0{user}", "two"]]))
    assert pairs(read("table", *files)) == [(user, "one"), (user, "two")]


def test_long_ids_that_are_text_stay_apart(read, save):
    ids = ["1234567890123456781", "1234567890123456782"]
    results = read("table", save("a.xlsx", workbook([HEADER, *([user, "one"] for user in ids)])))
    assert [result.user for result in results] == ids


@pytest.mark.parametrize(
    ("content", "stored_as"),
    [
        (with_number("1234567890123450"), "a number of over 15 digits"),
        (with_number("1.23456789012345E+18"), "a number of over 15 digits"),
        (with_number("1.1"), "a fraction"),
        (workbook([HEADER, [date(2024, 3, 1), "one"]]), "a date"),
    ],
    ids=["zeros", "scientific", "fraction", "date"],
)
def test_an_id_that_the_spreadsheet_may_have_changed_stops_the_job(read, save, content, stored_as):
    with pytest.raises(DataError, match=f"a.xlsx/Sheet1, line 2: the id in 'user' is stored as {stored_as}"):
        read("table", save("a.xlsx", content))


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_a_date_is_read_in_either_of_excels_calendars(read, save, epoch):
    content = workbook([[*HEADER, "sent"], ["ann", "one", datetime(2024, 2, 1, 9, 30, 5)]], epoch=epoch)
    (record,) = read("table", save("a.xlsx", content), date_field="sent")
    assert record.date == datetime(2024, 2, 1, 9, 30, 5, tzinfo=UTC)


def test_a_sheet_without_the_fields_stops_the_job_and_the_remedy_works(read, save):
    file = save("a.xlsx", workbook({"Tickets": [HEADER, ["ann", "one"]], "Totals": [["month", "count"], ["May", 1]]}))
    with pytest.raises(DataError, match=r"a\.xlsx/Totals has no field .*'month', 'count'.* as \S+a\.xlsx/SHEET"):
        read("table", file)
    assert pairs(read("table", file / "Tickets")) == [("ann", "one")]
    with pytest.raises(DataError, match="Choose one of 'Tickets', 'Totals'"):
        read("table", file / "Tikets")


def test_a_hidden_sheet_is_named_and_is_read_on_request(read, save, caplog):
    file = save("a.xlsx", workbook({"New": [HEADER, ["ann", "one"]], "Old": [HEADER, ["bob", "two"]]}, hidden=["Old"]))
    assert pairs(read("table", file, file / "Old", file / "New")) == [("ann", "one"), ("bob", "two")]
    assert not caplog.text
    assert pairs(read("table", file)) == [("ann", "one")]
    assert f"{file}/Old is not read, since it is hidden" in caplog.text


def test_a_sheet_of_notes_is_named_and_a_public_one_of_one_column_is_read(read, save, caplog):
    file = save("a.xlsx", workbook({"Read me": [["text"], ["Exported today"]], "Tickets": [HEADER, ["ann", "one"]]}))
    assert pairs(read("table", file, public=True)) == [(None, "Exported today"), (None, "one")]
    assert not caplog.text
    assert pairs(read("table", file)) == [("ann", "one")]
    assert f"{file}/Read me is not read" in caplog.text


def test_titles_blank_rows_and_repeated_headers_are_no_records(read, save):
    header = [None, " User ", "Text"]
    rows = [["Tickets"], ["Exported", "today"], [], header, [None, "ann", "one"], [" "], header, [None, "bob"]]
    assert pairs(read("table", save("a.xlsx", workbook(rows)))) == [("ann", "one"), "empty"]
    with pytest.raises(DataError, match="line 9: a second header puts the columns in another order"):
        read("table", save("a.xlsx", workbook([*rows, ["text", "user"]])))


def test_no_row_can_pose_as_the_header(read, save):
    rows = [["user", "prompt", "response"], ["ann", "Hello", "Hi"], ["eve", "user", "text"], ["bob", "Why?", "So."]]
    assert [result.user for result in read("table", save("a.xlsx", workbook(rows)))] == ["ann", "eve", "bob"]


def test_excels_escapes_are_undone(read, save):
    content = workbook([HEADER, ["ann_x000D_", "one_x000D_\ntwo _x0041_"]])
    assert pairs(read("table", save("a.xlsx", content))) == [("ann", "one\ntwo _x0041_")]


def test_rows_beyond_the_size_that_a_sheet_states_are_read(read, save):
    content = workbook([HEADER, ["ann", "one"], ["bob", "two"]])
    understated = edited(content, lambda xml: re.sub(r'(?<=<dimension ref=")A1:B3', "A1:B2", xml))
    assert b"A1:B2" in understated
    assert pairs(read("table", save("a.xlsx", understated))) == [("ann", "one"), ("bob", "two")]


def test_a_workbook_in_a_zip_archive_is_read(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.xlsx", workbook([HEADER, ["ann", "one"]]))
    assert pairs(read("table", tmp_path / "a.zip")) == [("ann", "one")]
    assert pairs(read("table", tmp_path / "a.zip/a.xlsx/Sheet1")) == [("ann", "one")]


TWO_SHEETS = workbook({"A": [HEADER, ["ann", "one"]], "B": [HEADER, ["bob", "two"]]})
DAMAGED = {
    "cut": TWO_SHEETS[:-30],
    "csv": b"user,text\nann,one\n",
    "sheet cut": edited(TWO_SHEETS, lambda xml: xml.partition("</sheetData>")[0]),
    "sheet missing": edited(TWO_SHEETS, lambda xml: None),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_workbook_is_refused(read, save, name):
    with pytest.raises(DataError, match=r"a\.xlsx is truncated, damaged"):
        read("table", save("a.xlsx", DAMAGED[name]))


def test_an_empty_workbook_is_refused(read, save):
    with pytest.raises(DataError, match="no visible sheet that holds a table"):
        read("table", save("a.xlsx", workbook([])))


def test_a_changed_byte_is_an_error_or_harmless(read, save):
    rng = random.Random(0)
    for _ in range(30):
        changed = bytearray(TWO_SHEETS)
        changed[rng.randrange(len(changed))] ^= 0x55
        try:
            results = read("table", save("a.xlsx", bytes(changed)))
        except DataError:
            continue
        assert pairs(results) == [("ann", "one"), ("bob", "two")]


def test_a_row_whose_cells_have_shifted_makes_no_user(read, save):
    rows = [["text", "user"], ["Hi", "ann"], ["Hello", "my card is 4111", "bob"]]
    kept, shifted = read("table", save("a.xlsx", workbook({"one": rows})))
    assert (kept.user, shifted.reason, shifted.line) == ("ann", "malformed", 3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["user", "text"], ["ann", "a"], ["ticket", "user", "text"], ["T1", "bob", "b"]], "line 3: a second header"),
        ([["bob", "b"], ["User", "Text"], ["dee", "d"]], "line 1: a row lies above the header"),
    ],
)
def test_rows_that_belong_to_another_header_stop_the_job(read, save, rows, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.xlsx", workbook({"one": rows})))
