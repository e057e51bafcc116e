"""The header is found though other text looks like one."""

import pytest

from gatelab.store.data.formats import read_sheet


@pytest.mark.parametrize(
    "text",
    [
        "input;Cost (net, gross, tax, fee);target\nhi;1;a\nho;2;b\n",
        "input,a|b|c|d,target\nhi,1,a\nho,2,b\n",
        "Input;customer tickets;\nid;input;target\n1;hi;a\n2;ho;b\n",
        "input,target\nhi,a\nho,b\n\x1a",
    ],
)
def test_the_same_rows_are_read(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    sheet = read_sheet(tmp_path / "rows.csv", "input")
    assert (sheet.column("input"), sheet.column("target")) == (["hi", "ho"], ["a", "b"])
