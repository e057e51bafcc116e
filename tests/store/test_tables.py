import csv
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gatelab.store.data.datasets import Datasets
from gatelab.store.data.formats import read_sheet
from gatelab.store.errors import LabError
from gatelab.store.lab.load import load_lab
from gatelab.store.limits import MAX_CELL_CHARACTERS, MAX_FILE_BYTES, MAX_LINE_CHARACTERS
from gatelab.store.lockfile import LockFile

RECORDS = [
    {"id": "007", "input": "café, “two”\nlines", "target": 1, "split": "train"},
    {"id": "7", "input": "it’s a; résumé", "target": 2, "split": "dev"},
]
CSV = 'id,input,target,split\n007,"café, “two”\nlines",1,train\n7,"it’s a; résumé",2,dev\n'
EXPECTED = [(r["id"], r["input"], str(r["target"]), r["split"]) for r in RECORDS]


def read(lab, name, settings=""):
    lab.declare(f'[data.rows]\npath = "{name}"', settings)
    return Datasets(lab.root, load_lab(lab.root), LockFile()).open["rows"].rows


def workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the export"])
    sheet = book.create_sheet("rows")
    for cells in (["Requests"], [], list(RECORDS[0]), *(list(record.values()) for record in RECORDS)):
        sheet.append(cells)
    book.save(path)


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


FILES = {
    "clean.csv": text(CSV),
    "pasted.csv": text(f"```csv\n{CSV}```\n"),
    "bom.csv": text(CSV, "utf-8-sig"),
    "utf16.csv": text(CSV, "utf-16"),
    "windows.CSV": text(CSV.replace("\n", "\r\n"), "cp1252"),
    "titled.csv": text("Requests, all of them\n\n" + CSV + ",,,\n\n"),
    "titled_as_a_column.csv": text("Input\n" + CSV),
    "joined.csv": text(CSV.replace("\n7,", "\nid,input,target,split\n7,")),
    "joined_with_boms.csv": text(CSV.replace("\n7,", "\n\ufeffid,input,target,split\n7,"), "utf-8-sig"),
    "joined_with_boms.jsonl": text("".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS)),
    "two_boms.csv": text("\ufeff" + CSV, "utf-8-sig"),
    "commas_in_a_header.csv": text(
        'sep=;\nid;input;target;split;fee, net\n007;"café, “two”\nlines";1;train;1,5\n7;"it’s a; résumé";2;dev;2\n'
    ),
    "spaced.csv": text(CSV.replace("id,input,target", " ID , Input,TARGET ").replace("train", " Train ")),
    "semicolons.csv": text('id;input;target;split\n007;"café, “two”\nlines";1;train\n7;"it’s a; résumé";2;dev\n'),
    "tabs.tsv": text('id\tinput\ttarget\tsplit\n007\t"café, “two”\nlines"\t1\ttrain\n7\tit’s a; résumé\t2\tdev\n'),
    "rows.jsonl": text("\n\n".join(map(json.dumps, RECORDS))),
    "list.json": text(json.dumps(RECORDS)),
    "wrapped.json": text(json.dumps({"version": 1, "rows": RECORDS})),
    "by_id.json": text(json.dumps({r["id"]: {k: v for k, v in r.items() if k != "id"} for r in RECORDS})),
    "rows.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
    "rows.xlsx": workbook,
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(lab, name):
    FILES[name](lab.root / name)
    assert [(row.id, row.input, row.target, row.split) for row in read(lab, name)] == EXPECTED


def test_labels_that_look_like_missing_values_stay_labels(lab):
    lab.write("rows.csv", "input,target\na,NA\nb,None\nc,true\n")
    assert [row.target for row in read(lab, "rows.csv")] == ["NA", "None", "true"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "input,target\nhello, world,open\n", "a.csv, line 2: 3 cells under 2 headers"),
        ("a.csv", 'input,target\nfine,open\n"never closed,open\nswallowed,open\n', "a.csv, line 3: unexpected end"),
        ("a.tsv", 'Title\ninput\ttarget\n"a\tx\nb"\ty\n', "line 3: a quote here joins several rows"),
        ("a.csv", "input,Input\na,b\n", "two columns named"),
        ("a.csv", "input,split\na,train\nb,\n", r"line 3 \(id 2\): the split is empty"),
        ("a.csv", "input,target\n,open\n", "line 2: input is empty"),
        ("a.csv", "input\n", "has no rows"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"input": "a"}\n{"input": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.json", "[" * 100_000, "nested more than 100 levels"),
        ("a.jsonl", f'{{"input": {"[" * 101}{"]" * 101}}}', "column 'input', is nested more than 100"),
        ("a.json", '{"7": {"input": "a"}, "7": {"input": "b"}}', "the key '7' is given twice"),
        ("a.csv", "prompt,completion\nHi, you,Hello\n", "line 2: 3 cells under 2 headers"),
        ("a.json", "[1]", "record 1: not an object"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "text", "not an xlsx workbook"),
        ("a.doc", "text", "unknown format"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_its_place(lab, name, content, said):
    lab.write(name, content)
    with pytest.raises(LabError, match=said):
        read(lab, name)


DRAW = "draw = { train = 0.6, dev = 0.2, held_out = 0.2 }"


def test_a_draw_keeps_groups_together_and_old_rows_in_place(lab):
    def splits(count, seed=0):
        lab.table("rows.csv", [{"input": f"row {n}", "group": n // 3} for n in reversed(range(count))])
        return {row.input: (row.group, row.split) for row in read(lab, "rows.csv", f"{DRAW}\nseed = {seed}")}

    before, after = splits(600), splits(1500)
    assert before.items() <= after.items()
    assert len(set(after.values())) == 500
    assert 0.55 < [split for _, split in after.values()].count("train") / 1500 < 0.65
    assert splits(600, seed=1) != before


def test_a_draw_by_date_keeps_its_cuts_once_it_has_run(lab):
    def splits(days):
        lab.table(
            "rows.csv", [{"input": f"day {d}", "target": "ab"[d % 2], "c": "a", "at": f"2026-01-{d:02}"} for d in days]
        )
        return lab("check", "--json").json["data"]["rows"]["splits"]

    lab.declare(
        f'[data.rows]\npath = "rows.csv"\ndate = "at"\n{DRAW}',
        '[choices.c1]\nquestion = "?"\noptions = "rows"\n[candidates.c]\nkind = "recorded"\ncolumn = "c"',
        '[suites.s]\nkind = "choice"\ndata = "rows:dev"\nchoice = "c1"',
        '[gates.g]\ncandidates = ["c"]\nsuites = ["s"]\ncriteria = ["s.accuracy > 0"]',
    )
    assert splits(range(10, 0, -1)) == {"held_out": 2, "dev": 2, "train": 6}
    lab("run")
    assert splits(range(1, 31)) == {"train": 6, "dev": 2, "held_out": 22}
    lab.edit("2026-01-05", "05/01/2026", "rows.csv")
    assert "date_format" in lab.refused("check")


def test_a_draw_does_not_open_rows_that_the_file_seals(lab):
    lab.write("rows.csv", "input,split\nplain,old\nsecret,Sealed\n")
    assert [row.input for row in read(lab, "rows.csv", DRAW)] == ["plain"]


def test_a_stray_quote_in_plain_tsv_is_text(lab):
    lab.write("rows.tsv", 'input\ttarget\n"it was\ta\n"Great" film\tb\nfine"\tc\n"say ""hi"""\td\n')
    assert [row.input for row in read(lab, "rows.tsv")] == ['"it was', '"Great" film', 'fine"', 'say "hi"']


def test_a_header_may_leave_its_index_column_unnamed(lab):
    lab.write("rows.csv", ",text,label\n0,one,a\n1,two,b\n2,three, with, commas,c\n")
    assert read_sheet(lab.root / "rows.csv").headers == ["", "text", "label"]


@pytest.mark.parametrize(
    ("name", "content", "headers"),
    [
        ("a.csv", "Exported,2026-12-01\ntext,label,note\na,x,\nb,y,\nc,x,\n", ["text", "label", "note"]),
        ("a.csv", "Requests, all of them\ntext;label\na;x\nb;y\n", ["text", "label"]),
        ("a.csv", "text,label,why; how\na,x,\nb,y,\n", ["text", "label", "why; how"]),
        ("a.tsv", "text\tlabel\none, two\tx\nthree, four\ty\n", ["text", "label"]),
    ],
)
def test_a_header_is_found_without_knowing_a_column(lab, name, content, headers):
    lab.write(name, content)
    assert read_sheet(lab.root / name).headers == headers


@pytest.mark.parametrize("spelt", ["Sealed ", "SEALED", "\xa0sealed", "sealed\u200b", "\ufeffsealed"])
def test_a_sealed_split_stays_sealed_however_it_is_spelt(lab, spelt):
    lab.write("rows.csv", f"input, Split \nplain,train\nsecret,{spelt}\n")
    assert [row.input for row in read(lab, "rows.csv")] == ["plain"]


def test_parquet_text_that_is_stored_as_bytes_is_text(lab):
    pyarrow.parquet.write_table(pyarrow.table({"input": ["café".encode()]}), lab.root / "rows.parquet")
    assert read(lab, "rows.parquet")[0].input == "café"


cells = st.text("a é,;|\t\n\"'", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from(",;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Export\n\n", "Requests, all; of them\n"]),
    st.integers(1, 2),
)
def test_no_text_in_a_cell_misleads_the_reader(lab, rows, separator, quoting, title, width):
    with (lab.root / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        file.write(title)
        writer = csv.writer(file, delimiter=separator if width > 1 else ",", quoting=quoting)
        writer.writerows(row[:width] for row in [("input", "target"), *rows])
    assert read_sheet(lab.root / "rows.csv", "input").column("input") == [text for text, _ in rows]


@pytest.mark.long
@pytest.mark.parametrize(("name", "form"), [("a.csv", "input\n%s\n"), ("a.jsonl", '{"input": "%s"}')])
def test_a_cell_may_reach_its_limit_and_no_more(lab, name, form):
    lab.write(name, form % ("a" * MAX_CELL_CHARACTERS))
    assert len(read(lab, name)[0].input) == MAX_CELL_CHARACTERS
    lab.write(name, form % ("a" * (MAX_CELL_CHARACTERS + 1)))
    with pytest.raises(LabError, match=r"line \d.*10,000,000 characters"):
        read(lab, name)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_line_over_the_limit_is_refused_unparsed(lab, name):
    (lab.root / name).write_text("input\n" + "," * (MAX_LINE_CHARACTERS + 1))
    with pytest.raises(LabError, match="line 2 is over 50,000,000 characters"):
        read(lab, name)


def test_an_invisible_mark_makes_no_other_group_or_label_and_opens_no_seal(lab):
    rows = [
        "one,bill,Acme,train",
        "two,bill\u200b,\u200e Acme\u200b ,train",
        "secret,bill,b,sealed",
        "secret\ufeff,bill,c,train",
    ]
    lab.write("a.csv", "\n".join(["input,target,group,split", *rows]))
    assert [(row.target, row.group) for row in read(lab, "a.csv")] == [("bill", "acme")] * 2


def test_a_stray_byte_in_utf8_is_refused_by_its_line(lab):
    (lab.root / "a.csv").write_bytes(CSV.encode() + "8,it’s pasted,1,dev\n".encode("cp1252"))
    with pytest.raises(LabError, match="reads as utf-8 up to line 5"):
        read(lab, "a.csv")


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("Не могу войти в систему, помогите", "cp1251"),  # noqa: RUF001
        ("Nie mogę się zalogować, proszę o pomoc", "cp1250"),
        ("ログインできません。支払いについて教えてください", "cp932"),
        ("我无法登录系统。请帮我处理付款问题", "gb18030"),
        ("ログインできません", "utf-16-le"),
        ("a terminal's \x1b$B and \x1b(B, and +AGE-", "ascii"),
    ],
)
def test_other_scripts_are_read_as_saved(lab, cell, encoding):
    (lab.root / "a.csv").write_bytes(f'input,target\n"{cell}",yes\n'.encode(encoding))
    assert read(lab, "a.csv")[0].input == cell


def test_a_file_over_the_limit_is_refused_unread(lab):
    with (lab.root / "a.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(LabError, match="limit of 1 GiB"):
        read(lab, "a.csv")


def test_a_workbook_with_a_stray_cell_far_away_is_refused_before_it_is_laid_out(lab):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "input", "stray"
    book.save(lab.root / "a.xlsx")
    with pytest.raises(LabError, match="Cell limit exceeded"):
        read(lab, "a.xlsx")


def test_a_mark_that_nobody_can_see_does_not_hide_the_split_column(lab):
    lab.write("rows.csv", "input,split\u200b\nplain,train\nsecret,sealed\n")
    assert [row.input for row in read(lab, "rows.csv", DRAW)] == ["plain"]
