"""A whole lab, saved as Windows and spreadsheets save it, is the same lab."""

import csv
import io

import pytest

from support import ROWS, gate, last_text

pytestmark = pytest.mark.long

TEXTS = ["Où est le café, déjà?", "It’s a résumé;\nin two lines", "{input} {{ 7 * 7 }} {% x %} %s $HOME \\1"]
TABLES = {
    "rows.csv": [
        ["id", "input", "target", "split"],
        *zip(["007", "7", "1e3"], TEXTS, ["NA", "true", "1"], ["test"] * 3, strict=True),
        ["8", "a secret", "None", "sealed"],
    ],
    "answers.csv": [["id", "answer"], ["007", "NA"], ["7", "None"], ["1e3", "1"]],
    "options.csv": [["option", "description"], *([name, "Café, déjà"] for name in ("NA", "None", "true", "1"))],
    "operations.csv": [["operation", "option", "examples"], ["look", "NA", "où|déjà"], ["book", "1", "réserver"]],
}
PARTS = [
    ROWS,
    '[choices.c]\nquestion = "Which café?"\noptions = "options.csv"',
    '[suites.s]\nkind = "choice"\ndata = "rows:test"\nchoice = "c"\norders = 1',
    '[candidates.old]\nkind = "recorded"\npath = "answers.csv"',
    '[candidates.rule]\nkind = "rule"\ntable = "operations.csv"\nstem = "hosted"',
    '[candidates.new]\nkind = "prompted"\nmodel = "hosted"\nsystem = "voice.md"',
    gate(["new", "rule"], ["s.accuracy >= 50%"], "old"),
]


def save(lab, endpoint, encoding="utf-8", separator=",", untidy=False):
    files = {"lab.toml": "\n".join([*PARTS, endpoint.model()]), "voice.md": "Soyez précis à chaque fois.\n\n{input}\n"}
    for name, (header, *rows) in TABLES.items():
        if untidy:
            loose = [column in ("target", "split", "answer") for column in header]
            rows = [[f" {c.upper()} " if wrong else c for c, wrong in zip(row, loose, strict=True)] for row in rows]
            header, rows = ["Export, January"], [[], [f" {c.title()} " for c in header], *rows, [""] * len(header), []]
        csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows([header, *rows])
        files[name] = text.getvalue()
    for name, text in files.items():
        (lab.root / name).write_text(text, encoding, newline="\r\n" if untidy else "\n")


def test_it_gives_the_same_scorecard_under_the_same_lock_and_asks_nothing_again(lab, endpoint):
    endpoint.script = lambda body: "look" if "look" in last_text(body) else "NA"
    save(lab, endpoint)
    clean, asked = lab.card()["candidates"], len(endpoint.requests)
    assert [clean[name]["metrics"]["s.accuracy"]["value"] for name in ("old", "new", "rule")] == [2 / 3, 1 / 3, 1 / 3]
    for encoding, separator in [("utf-8-sig", ","), ("utf-16", "\t"), ("cp1252", ";")]:
        save(lab, endpoint, encoding, separator, untidy=True)
        assert (lab.card()["candidates"], len(endpoint.requests)) == (clean, asked)
    assert "secret" not in str(endpoint.requests)
    # Neither a row nor a prompt file is a template.
    assert any(
        TEXTS[2] in last_text(b) and "fois.\n\n{input}" in b["messages"][0]["content"] for b in endpoint.requests
    )
