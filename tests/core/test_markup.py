"""Users' text stays text."""

import pytest

from bbt_ipt.core import markup


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("=1+1", "'=1+1"),
        (" @x", "' @x"),
        ("-2+3", "'-2+3"),
        ("\tx", "'\tx"),
        ("-2.5", "-2.5"),
        ("a=b", "a=b"),
        (None, ""),
    ],
)
def test_no_cell_becomes_a_formula(cell, written):
    assert markup.spreadsheet(cell) == written
