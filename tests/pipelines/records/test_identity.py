import random

import pytest

from pipelines.records.identity import AmbiguousId, normalise_id

PEOPLE = [
    ["17", " 17", "17 ", "17.0", "17.00", "17,0", "017", "+17", "'17", '="17"', "1.7E+01", "１７", "17\xa0"],
    ["170", "170.0", "170\0\0", "١٧٠", "१७०"],
    ["annlee@gmail.com", "Ann.Lee@gmail.com", "ann.lee+shop@googlemail.com"],
    ["ann.lee@example.com", "ann.lee+shop@example.com"],
    ["annlee@example.com"],
    ["ann@bücher.de", "ann@xn--bcher-kva.de", "ANN@XN--BCHER-KVA.DE"],
    ["ann@xn--!.de"],
    ["020 7946 0958", "02079460958", "(020) 7946-0958", "020.7946.0958", "020 / 7946 0958"],
    ["+44 20 7946 0958", "0044 20 7946 0958"],
    ["612 34 56 78", "612345678"],
    ["(11) 98765-4321", "11987654321"],
    ["1234-56789"],
    ["12345-6789"],
    ["-17", "-17.0"],
    ["0", "0.0", "000"],
    ["1234567", "1.234567e+06", "1,234,567", "1.234.567", "1 234 567", "1\u202f234\u202f567", "1'234'567", "12,34,567"],
    ["100000", "1e+05", "100,000", "100,000.00"],
    ["9007199254740993"],
    ["9007199254740992"],
    ["12e45678"],
    ["ann@example.com", "Ann@Example.COM", "Ann Lee <ann@example.com>", "mailto:ann@example.com"],
    ["bob@example.com", "bob@example.com (Bob Lee)", "Bob Lee (Bob@example.com)", '"Lee, Bob" <bob@example.com>'],
    ["Yılmaz", "YILMAZ", "Yilmaz", "YİLMAZ"],
    ["Οδυσσέας", "ΟΔΥΣΣΕΑΣ"],
    ["@ann", "ann"],
    ["+1 (202) 555-0143", "+12025550143", "+1 202 555 0143", "12025550143", "1-202-555-0143"],
    ["(202) 555-0143", "202.555.0143", "2025550143"],
    ["1-23"],
    ["12-3"],
    ["10.1.23.4"],
    ["10.12.3.4"],
    ["ann@example.org", "<ann@example.org>"],
    ["José Díaz", "JOSÉ  DÍAZ", "Jose\u0301 Di\u0301az", "\ufeffJosé\xa0Díaz\u200b"],
    ["Straße", "STRASSE"],
    ["O'Neil", "O’Neil"],
    ["Anne-Marie", "Anne‐Marie", "Anne–Marie"],
    [
        "a1b2c3d4-0000-4abc-8def-0123456789ab",
        "{A1B2C3D4-0000-4ABC-8DEF-0123456789AB}",
        "a1b2c3d400004abc8def0123456789ab",
    ],
]


def test_each_person_has_one_id_and_it_is_their_own():
    ids = [{normalise_id(spelling) for spelling in spellings} for spellings in PEOPLE]
    assert [found for found in ids if len(found) != 1 or None in found] == []
    assert len(set().union(*ids)) == len(PEOPLE)


@pytest.mark.parametrize("spelling", ["", "  ", "NULL", "None", "NaN", "N/A", "\\N", "[deleted]", "#N/A", "-"])
def test_a_placeholder_is_nobody(spelling):
    assert normalise_id(spelling) is None


@pytest.mark.parametrize(
    "spelling", ["1.23457e+06", "1.23457E+17", "1,23457E+11", "1e+16", "9007199254740992.0", "17.000"]
)
def test_a_number_that_could_be_several_ids_is_refused(spelling):
    with pytest.raises(AmbiguousId):
        normalise_id(spelling)


def test_every_way_of_formatting_a_whole_number_gives_that_number():
    rng = random.Random(0)
    for _ in range(500):
        number = rng.randrange(10 ** rng.randint(1, 15))
        for form in ["d", "020d", ",d", ",.2f", ".1f", "+d", ">22d", ".15e"]:
            assert normalise_id(format(number, form)) == str(number), form
