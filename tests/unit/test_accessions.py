"""Accession lists, as people save them."""

import openpyxl
import pytest

from gateway.errors import UsageError
from gateway.routing import accessions


def read(tmp_path, text):
    (path := tmp_path / "list.csv").write_bytes(text.encode())
    return [(one.number, one.patient, one.line) for one in accessions.read(path)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff007\r\n\r\n A*1 \r\n007\r\n", [("007", None, 1), ("A*1", None, 3)]),
        ("Accessions\n\nAcc #;MRN\n007;P1\n;P2\nA1;\n", [("007", "P1", 4), ("A1", None, 6)]),
        ('Name,AccessionNumber\n"Doe, J",1.250\n', [("1.250", None, 2)]),
        (
            "Accession No.\tSize\n13.01.2020\t1,5\n1.250\t2\n",
            [("13.01.2020", None, 2), ("1.250", None, 3)],
        ),
    ],
)
def test_each_number_is_read_as_it_is_written(tmp_path, text, expected):
    assert read(tmp_path, text) == expected


def test_a_workbooks_numbers_stay_whole(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Accession number"], [20200117001], ["0012"]):
        book.active.append(row)
    book.save(path := tmp_path / "list.xlsx")
    assert [one.number for one in accessions.read(path)] == ["20200117001", "0012"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accession\nA1\n2.02001E+11\n", "line 3: '2.02001E\\+11': a spreadsheet has rounded it"),
        ("Exam;Patient\nA1;P1\n", "no column is headed accession"),
        ("accession\n", "has no accession numbers"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)
