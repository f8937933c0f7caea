import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from pipelines.dataset import DataError
from pipelines.records.dates import AmbiguousDate, BadDate, parse_date

MOMENT = datetime(2024, 1, 31, 18, 30, tzinfo=UTC)


@pytest.fixture(autouse=True)
def far_from_greenwich(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-01-31T18:30:00Z",
        "2024-01-31 18:30",
        "2024-01-31T20:30:00.000+02:00",
        "2024/01/31 18:30:00 UTC",
        "31.01.2024 18:30",
        "1/31/24 6:30 PM",
        "Jan 31, 2024 1:30 pm EST",
        "Wed, 31 Jan 2024 20:30:00 GMT+2",
        "20240131183000",
        "1706725800",
        "1706725800000",
        "45322.7708333333",
    ],
)
def test_every_spelling_gives_the_same_moment(spelling):
    assert parse_date(spelling) == MOMENT


def test_any_day_is_read_back_from_any_format():
    rng = random.Random(0)
    formats = {"%d/%m/%Y": "day-first", "%m/%d/%y": "month-first", "%d.%m.%Y": None, "%d-%b-%y": None, "%Y%m%d": None}
    for _ in range(200):
        day = datetime(1995, 1, 1, tzinfo=UTC) + timedelta(days=rng.randrange(12_000))
        for form, order in formats.items():
            assert parse_date(day.strftime(form), order) == day, form


@pytest.mark.parametrize(
    "spelling", ["soon", "Jan 31", "March 2024", "18:30", "2024-02-30", "17", "1 Jan 2024 1:00 IST"]
)
def test_a_missing_or_impossible_part_is_never_filled_in(spelling):
    with pytest.raises(BadDate):
        parse_date(spelling)


def test_day_and_month_are_never_guessed():
    with pytest.raises(AmbiguousDate):
        parse_date("01/02/2024")
    assert [parse_date(blank) for blank in ("", "NULL", "0000-00-00")] == [None] * 3


def test_a_file_settles_its_own_order_of_day_and_month_or_the_option_does(read, save):
    def months(*dates, **options):
        path = save("a.csv", "user,text,day\n" + "".join(f"1,a,{date}\n" for date in dates))
        return [row.date.month for row in read("table", path, date_field="day", **options)]

    assert months("01/02/2024", "31/03/2024") == [2, 3]
    assert months("01/02/2024", "03/31/2024") == [1, 3]
    assert months("01/02/2024", date_order="day-first") == [2]
    with pytest.raises(DataError, match=r"line 2: .*--date-order"):
        months("01/02/2024")
    with pytest.raises(DataError, match=r"line 3: .*one way"):
        months("31/01/2024", "01/31/2024")
