"""What users and models write is shown, and never obeyed, in every form of output."""

import csv
import io
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gatelab.console.exports.document import Bullets, Heading, Paragraph, Table, printable
from gatelab.console.exports.markdown import to_markdown
from gatelab.console.exports.tables import to_csv
from support import ROWS, gate, last_text, recorded

steady = settings(derandomize=True, database=None, deadline=None, max_examples=120)
MARKS = [*"\\`*_[]()|~<>&#+-=!@;:.\n\r\t 1a", "---", "1. ", "<b>", "&amp;", "<1@a.b>", "\x1b[2J", "\0"]
marked = st.lists(st.sampled_from(MARKS), min_size=1, max_size=5).map("".join)
MARKDOWN = MarkdownIt("gfm-like", {"linkify": False})
ODD = "[/x][b]\x1b]0;t\x07\x9b2J\uffff<i>&'{0}%s"


@steady
@given(marked.filter(lambda text: printable(text).strip()))
def test_markdown_renders_a_text_as_it_is(text):
    def parsed(words):
        return MARKDOWN.parse(
            to_markdown([Heading(words), Paragraph(words), Bullets([words]), Table([words], [[words]])])
        )

    tokens = parsed(text)
    assert [token.type for token in tokens] == [token.type for token in parsed("plain")]
    shown = [(child.type, child.content) for token in tokens for child in token.children or ()]
    assert shown == [("text", " ".join(printable(text).split()))] * 5


@steady
@given(marked, marked)
def test_no_cell_of_a_csv_is_a_formula_or_starts_a_row(header, text):
    lines = list(csv.reader(io.StringIO(to_csv([{header: f"{text}=A1", "n": -1.5}]), newline="")))
    assert ([len(cells) for cells in lines], lines[1][1]) == ([2, 2], "-1.5")
    assert not re.match(r"[\s\0]*[=+@-]", lines[1][0])


@pytest.fixture
def odd_lab(lab, endpoint):
    """The odd text is in an id, a prompt, an option, a tag, an answer and an endpoint's complaint."""
    rows = [{"id": f"{n}{ODD}", "input": f"{n} {ODD}", "target": (ODD, "b")[n % 2], "tag": ODD} for n in range(4)]
    lab.table("rows.csv", [row | {"old": "b", "new": row["target"]} for row in rows])
    lab.declare(
        ROWS,
        '[choices.c]\nquestion = "[/q]\\u001b[2J?"\noptions = "rows"',
        '[suites.s]\nkind = "choice"\ndata = "rows"\nchoice = "c"\nby = "tag"',
        '[suites.w]\nkind = "keyed"\ndata = "rows"',
        recorded("old", "new"),
        endpoint.model(),
        '[labels.l]\ndata = "rows"\nchoice = "c"\nsources = ["old", "new"]',
        gate(["hosted"], ["s.accuracy >= 90%", "s.recall.* >= 90%", "w.match >= 90%"], "old", ["s", "w"]),
    )
    endpoint.script = lambda body: (400, {"error": ODD}, {}) if last_text(body).startswith("3") else ODD
    return lab


@pytest.mark.long
def test_no_command_prints_a_control_character(odd_lab):
    commands = [["check"], ["run"], ["scorecard", "g"], ["rows", "g", "hosted"], ["rows", "g", "hosted", "w.match"]]
    commands += [["scorecard", "g", "--format", form] for form in ("md", "json", "junit")]
    commands += [["label", "l"], ["jobs"], ["logs"], ["ask", "hosted", "--write", ODD], ["lock", "g"]]
    results = [odd_lab(*command) for command in commands]
    assert [result for result in results if re.search("[\x1b\x07\x9b]", result.out + result.err)] == []
    assert "[/x][b]" in results[3].out
    cases = ElementTree.fromstring(results[7].out).iter("testcase")
    assert any("[/x][b]" in case.get("name") and "<i>&'{0}%s" in case.get("name") for case in cases)


@pytest.mark.long
def test_no_view_of_the_console_draws_a_control_character(odd_lab, console):
    odd_lab("run")

    @console
    async def _(user):
        async def looks(keys, pattern):
            await user.does(keys, pattern)
            assert not re.search("[\x1b\x07\x9b]", user.screen), user.screen

        odd = re.escape("[/x][b]")
        await looks("2", f"endpoint said.*{odd}")
        await looks("3", "Gate g")
        await looks("j\n", f"Prompt: . {odd}")
        await looks("q5", "disputed")
        await looks("\n", f"Disputes of l(.|\n)*{odd}")
        await looks("q4", "Can be served")
        odd_lab.write("lab.toml", '[data."[/x][b]\\u001b]0;t\\u0007"]\nsheet = 1')
        await looks("", odd)
        await looks("1", odd)
