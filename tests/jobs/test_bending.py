"""Ways in which held-out rows could reach training, or a locked gate could be bent, that must stay shut."""

import json

import pytest

from gatelab.jobs.stats.declines import declines, invented_figures
from support import KEYED, MINILM, ROWS, gate, last_text, recorded, unlike

REFERENCE = " ".join(map(unlike, range(50, 56)))


def lora(tiny, data):
    return f'[train.t]\nkind = "lora"\nbase = "{tiny}"\ndata = "{data}"\n'


def training(lab):
    from gatelab.jobs.api.workspace import Workspace

    workspace = Workspace(lab.root)
    return workspace.draft(workspace.freeze(["t"])).training("t")


def splits(lab, **texts):
    rows = [{"input": text, "target": "key", "split": split} for split, own in texts.items() for text in own]
    lab.table("rows.csv", rows)


def test_rephrasing_does_not_launder_a_row(lab, endpoint, tiny):
    splits(lab, train=[unlike(1), unlike(2)], test=[unlike(2)])
    family = '[families.f]\nkind = "phrasings"\ndata = "rows:train"\nwriter = "hosted"\nper_row = 1\n'
    lab.declare(ROWS, endpoint.model(), family, lora(tiny, "f"))
    endpoint.script = lambda body: f"1.5 TB {unlike(last_text(body))}?"
    lab("run", "f")
    assert [(row.origin, row.input[:6]) for row in training(lab).rows] == [(unlike(1), "1.5 TB")]

    shown = '[candidates.c]\nkind = "prompted"\nmodel = "hosted"\nexamples = "f"\n'
    lab.declare(
        ROWS, endpoint.model(), family, shown, KEYED.replace("rows", "rows:train"), gate(["c"], ["s.match >= 0"])
    )
    assert "has as examples, 1 of the rows" in lab.card()["candidates"]["c"]["reasons"][0]


def test_a_template_hides_neither_a_held_out_prompt_nor_a_nearly_sealed_row(lab, tiny):
    sealed = " ".join(map(unlike, range(9, 13)))
    splits(lab, train=[unlike(1), sealed + " x"], test=[unlike(2)], sealed=[sealed])
    family = f'[families.f]\nkind = "template"\ndata = "rows"\nprompt = "{REFERENCE[:40]} {{input}}"\n'
    lab.table("more.csv", [{"prompt": f"{REFERENCE[:40]} {unlike(n)}", "completion": "key"} for n in (2, 3)])
    lab.declare(ROWS, '[data.more]\npath = "more.csv"', family, lora(tiny, "f").replace('"f"', '["f", "more"]'))
    assert sorted(row.input[41:] for row in training(lab).rows) == sorted([unlike(1), unlike(3)])


def test_a_chats_earlier_turns_are_guarded(lab, tiny):
    splits(lab, train=[unlike(1)], test=[unlike(2)], sealed=[unlike(3)])
    turns = [[unlike(n), "key", "Why?", "Because."] for n in (2, 3, 4)]
    chats = [[{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(own)] for own in turns]
    lab.write("chats.jsonl", "".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    lab.declare(ROWS, '[data.chats]\npath = "chats.jsonl"', lora(tiny, "chats"))
    assert [row.earlier[0][1] for row in training(lab).rows] == [unlike(4)]
    assert lab("check", "--json").json["data"]["chats"]["sealed"] == 1


def test_a_corpus_gives_away_no_sealed_row_and_no_reference_answer(lab, tiny):
    rows = [
        {"input": unlike(1), "target": REFERENCE, "split": "test"},
        {"input": unlike(2), "target": "k", "split": "sealed"},
    ]
    lab.table("rows.csv", rows)
    (lab.root / "notes").mkdir()
    for name, text in {
        "a.md": REFERENCE,
        "b.md": unlike(2),
        "c.md": unlike(3),
        "d.md": "",
        "manifest.json": "{}",
    }.items():
        lab.write(f"notes/{name}", text)
    family = '[families.f]\nkind = "template"\ndata = "c"\nprompt = "Recite {url}"\ncompletion = "{input}"\n'
    lab.declare(ROWS, f'[corpora.c]\npath = "notes"\nembedder = "{MINILM}"', family, lora(tiny, "f"))
    assert [row.target for row in training(lab).rows] == [unlike(3)]
    report = lab("run", "c", "f", "--json").json["corpora"]["c"]
    assert (report["documents"], report["sealed"], report["empty"]) == (2, 1, ["d.md", "manifest.json"])
    assert unlike(2).encode() not in lab.stored_bytes()


def test_a_new_name_brings_no_opponent_of_its_own(lab):
    lab.table("rows.csv", [{"input": unlike(n), "target": "a", "old": "a", "new": "b", "straw": "b"} for n in range(3)])
    tables = ROWS, KEYED, recorded("old", "new", "straw"), '[candidates.again]\nkind = "recorded"\ncolumn = "new"'
    lab.declare(*tables, gate(["new"], ["s.match >= control"], "old"))
    lab("gate", "g", status=1)
    lab.declare(*tables, gate(["again"], ["s.match >= control"], "old", extra='against = { again = "straw" }'))
    assert "opponent of again" in lab.refused("gate", "g")


def test_passing_where_it_is_excused_promotes_nothing(lab, endpoint):
    lab.table("rows.csv", [{"input": "a", "target": "exact", "hard": "x"}])
    lab.write("live.md", "live")
    tables = '[surfaces.live]\nsystem = "live.md"\n[surfaces.search]\n[suites.t]\nkind = "keyed"\ndata = "rows"\n'
    extra = 'surfaces = ["live", "search"]\nnot_valid = { search = { t = "moot" } }'
    criteria = ["s.match >= 100%", "t.match >= 100%"]
    lab.declare(
        ROWS, KEYED, endpoint.model(), tables + 'grader = "declines"', gate(["hosted"], criteria, None, "st", extra)
    )
    cards = lab("gate", "g", "--json", status=1).json["candidates"]
    assert [(card["verdict"], card["promotable"]) for card in cards.values()] == [("fail", False), ("pass", False)]
    lab.write("live.md", "kinder")
    assert "surface live changed" in lab.refused("gate", "g")


def test_written_rows_cannot_be_dealt_again(lab, endpoint):
    lab.table("rows.csv", [{"input": "Why?", "target": "Because."}])
    family = '[families.f]\nkind = "phrasings"\ndata = "rows"\nwriter = "writer"\n'
    models = endpoint.model(), endpoint.model("writer", "price = { input = 1000, output = 0 }")
    lab.declare(ROWS, *models, family, KEYED.replace("rows", "f"), gate(["hosted"], ["s.match >= 100%"]))
    assert lab("check", "--json").json["calls"] == 1 + 3
    endpoint.script = lambda body: "Hard one?"
    assert lab("gate", "g", "--json", status=1).json["cost"]["money"] == pytest.approx(0.1)
    endpoint.script = lambda body: "Easy one?" if body["model"] == "writer" else "Because."
    for command in (("gate", "g", "--fresh"), ("gate", "g"), ("promote", "hosted")):
        assert "the rows that a model wrote changed" in lab.refused(*command)


def test_a_recorded_judge_speaks_only_of_the_answers_that_it_saw(lab):
    lab.table("rows.csv", [{"input": unlike(n), "target": "k", "old": "a", "new": "b", "j": "A"} for n in range(8)])
    suite = '[suites.s]\nkind = "pairwise"\ndata = "rows"\njudge = "j"\n'
    lab.declare(ROWS, recorded("old", "new", "j"), suite, gate(["new"], ["s.win_rate > 50%"], "old"))
    lab("gate", "g")
    lab("promote")
    lab.edit(",b,", ",bananas,", "rows.csv")
    assert "what the recorded judge saw changed" in lab.refused("gate", "g")
    lab("lock", "g", "--amend", "judged again")
    assert "could not be compared" in lab.card()["candidates"]["new"]["grounds"]


def test_another_name_for_a_judge_keeps_its_calibration(lab, endpoint):
    lab.table(
        "rows.csv",
        [{"input": unlike(n), "target": "k", "new": "a", "label": ["match", "miss"][n % 2]} for n in range(4)],
    )
    tables = '[calibrations.c]\njudge = "hosted"\ndata = "rows"\nanswers = "new"\n[candidates.j]\nkind = "prompted"\n'
    lab.declare(
        ROWS,
        recorded("new"),
        endpoint.model(),
        tables + 'model = "hosted"',
        KEYED + 'judge = "j"',
        gate(["new"], ["s.match > 0"]),
    )
    endpoint.script = lambda body: "match"
    assert "not shown to beat chance" in lab("gate", "g", status=3).out


def test_two_corpora_cannot_share_a_home(lab):
    lab.declare(*(f'[corpora.{name}]\nembedder = "e"\npostgres_env = "PG"' for name in "ab"))
    assert "a lives there too" in lab.refused("check")


def test_a_boast_is_no_decline_and_a_name_no_figure():
    assert not any(map(declines, ["I have no hesitation.", "I don't have any concerns.", "I can't say enough for it."]))
    assert all(map(declines, ["I **cannot** say.", "That cannot be answered.", "I can't discuss the roadmap."]))
    assert invented_figures("S3, IPv6, v1.2: ten gigabytes in six months", "") == ["six months", "ten gigabytes"]
