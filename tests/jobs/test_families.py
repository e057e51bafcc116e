"""Families of training pairs, and the files that import as they are."""

import json

import pytest

from gatelab.jobs.families.punctuation import only_punctuation_differs
from support import ROWS, gate, last_text, unlike


def family(kind, extra=""):
    writer = 'writer = "hosted"' if kind != "template" else ""
    return f'[families.f]\nkind = "{kind}"\ndata = "rows"\n{writer}\n{extra}\n'


def built(lab):
    return lab("run", "f", "--json").json["families"]["f"]


def exported(lab, name="f"):
    folder = lab.root / f"out{len(list(lab.root.glob('out*')))}"
    lab("export", "f", folder)
    return [json.loads(line) for line in (folder / f"{name}.jsonl").open()]


def test_a_question_is_kept_only_if_the_judge_finds_it_fully_answered(lab, endpoint):
    topics = ["whole", "half", "mute", "pointing", "garbled"]
    lab.table("rows.csv", [{"input": f"A note on {topic} things."} for topic in topics] + [{"input": "Short."}])
    lab.declare(ROWS, endpoint.model(), endpoint.model("judge"), family("questions", 'judge = "judge"\nmin_words = 3'))

    def script(body):
        topic = next(topic for topic in topics if f"on {topic}" in last_text(body))
        if body["model"] == "hosted":
            return {"mute": "Sure.", "pointing": "What does the text say?"}.get(topic, f'Here:\n1. "Why {topic}?"')
        said = {"whole": "fully", "half": "partly"}.get(topic, "maybe")
        return json.dumps({"reasoning": f"On {topic}.", "answer": said})

    endpoint.script = script
    report = built(lab)
    assert (report["rows"], report["kept"], report["keep_rate"]) == (6, 1, 1 / 6)
    assert [(row["prompt"], row["completion"]) for row in exported(lab)] == [("Why whole?", "A note on whole things.")]
    assert [(row["reason"], row["detail"]) for row in exported(lab, "f-rejected")] == [
        ("the text answers only part of the question", "On half."),
        ("the writer gave no question", "Sure."),
        ("the question points at a text that the asker has not seen", ""),
        ("the judge gave no verdict (the answer is not an option)", ""),
        ("the text is under 3 words", ""),
    ]


def test_phrasings_share_a_passage_and_a_group(lab, endpoint):
    lab.table("rows.csv", [{"input": "What are the tests?", "target": "Restore, exit and custody."}])
    lab.declare(ROWS, endpoint.model(), family("phrasings"))
    endpoint.script = lambda body: "- Which tests?\n- which tests ?\n- How do you judge?\n- One too many?"
    assert built(lab)["rejected"] == {"it repeats an earlier row": 1}
    rows = exported(lab)
    assert [row["prompt"] for row in rows] == ["Which tests?", "How do you judge?"]
    assert {(row["completion"], row["group"]) for row in rows} == {("Restore, exit and custody.", "1")}


def test_refusals_pass_every_hard_check(lab, endpoint):
    written = {
        "I cannot say for 50 users, as I have no benchmarks.": None,
        "It is very fast, as all of the benchmarks show.": "it does not decline in so many words",
        "I cannot say, though benchmarks suggest 900 a second.": "it gives a figure that is not in the prompt",
        "I cannot say: benchmarks.": "under 6 words",
        "I cannot say what their roadmap has in store.": "it declines on another axis",
        "I cannot say anything at all about that one.": "it does not speak of the question's axis",
    }
    lab.table("rows.csv", [{"input": f"50 users, case {'abcdef'[n]}?", "axis": "Speed "} for n in range(6)])
    axes = 'min_words = 6\naxes = { speed = ["benchmark"], plans = ["roadmap"] }'
    lab.declare(ROWS, endpoint.model(), family("refusals", axes))
    endpoint.script = lambda body: list(written)["abcdef".index(last_text(body).partition("case ")[2][0])]
    found = exported(lab) + exported(lab, "f-rejected")
    assert {row["completion"]: row.get("reason") for row in found} == written
    lab.edit("Speed ", "sped", "rows.csv")
    assert "rows.csv, line 2: 'sped' is not among the `axes`" in lab.refused("check")


def test_only_punctuation_is_rewritten_and_the_rate_is_reported(lab, endpoint):
    rewrites = {
        "Good — we saw it.": "Good. We saw it.",
        "Bad — we saw it.": "Poor. We saw it.",
        "Slow — at 1.5 s.": "Slow, at 15 s.",
        "Odd — we saw it.": "Odd -- we saw it.",
    }
    lab.table(
        "rows.csv", [{"input": unlike(n), "target": text} for n, text in enumerate([*rewrites, "All is well now."])]
    )
    lab.declare(ROWS, endpoint.model(), family("template", 'normalise = { writer = "hosted" }'))
    endpoint.script = lambda body: rewrites[last_text(body).rpartition("\n")[2]]
    dashes = built(lab)["normalising"]
    assert [dashes[key] for key in ("above", "rewritten", "refused", "rate_before", "rate_after")] == [
        4,
        1,
        3,
        200,
        150,
    ]
    assert [row["completion"] for row in exported(lab)][:3] == ["Good. We saw it.", *list(rewrites)[1:3]]
    assert not only_punctuation_differs("It fell -5%", "It fell 5%")


def templated(lab, tiny, count=12):
    rows = [{"input": unlike(n), "target": f"ruling {n}", "vendor": f"V{n % 4}"} for n in range(count)]
    lab.table("rows.csv", rows)
    data = ROWS + 'group = "vendor"\nheld_out_groups = ["v3"]\n'
    preamble = " ".join(map(unlike, range(100, 120)))
    prompt = f'prompt = "{preamble} {{{{x}}}} {{vendor}}: {{input}}"'
    train = f'[train.t]\nkind = "lora"\nbase = "{tiny}"\ndata = "f"\n[suites.s]\nkind = "keyed"\ndata = "f:held_out"\n'
    lab.declare(data, family("template", prompt), train, gate(["t"], ["s.match >= 0%"]))


def test_a_template_holds_whole_groups_out_and_its_boilerplate_is_no_leak(lab, tiny):
    templated(lab, tiny)
    lab.edit("ruling 0", "", "rows.csv")
    report = built(lab)
    assert (report["splits"], report["rejected"]) == ({"train": 8, "held_out": 3}, {"its target is empty": 1})
    assert exported(lab)[0]["prompt"].endswith(f" {{x}} V1: {unlike(1)}")
    assert not [note for note in lab("check", "--json").json["gates"]["g"]["warnings"] if "undecided" in note]
    assert "holds rows that the gate" in lab.refused("try", "t", "--suite", "s")
    lab.edit("{vendor}", "{vender}")
    assert "has no column 'vender'" in lab.refused("check")


def test_a_person_rejects_rows_of_a_sample(lab, tiny):
    templated(lab, tiny)
    first = lab("review", "f", "--audit", 3, "--json", stdin="reject\nkeep\nq\n")
    assert (first.json["kept"], first.json["audit"]["rows"], first.json["audit"]["wrong"]) == (11, 2, 1)
    assert "1 row to review" in lab("review", "f", "--audit", 3, stdin="q\n").err
    (rejected,) = exported(lab, "f-rejected")
    assert (rejected["reason"], rejected["completion"] in first.err) == ("a person rejected it", True)
    assert " V3: " not in lab("review", "f", stdin="s\n" * 9).err
    lab.edit("[families.f]", "[families.renamed]")
    lab.edit('data = "f', 'data = "renamed')
    assert lab("review", "renamed", "--again", "--json", stdin="q\n").json["kept"] == 11
    assert lab("review", "renamed", "--again", "--json", stdin="keep\n").json["kept"] == 12


CHAT = [
    {"role": r, "content": r[:2] + str(n)} for n, r in enumerate(["system", "user", "assistant", "user", "assistant"])
]


@pytest.mark.parametrize(
    ("record", "sent"),
    [
        ({"prompt": "us3", "completion": "as4"}, CHAT[3:4]),
        ({"messages": CHAT}, CHAT[:4]),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, CHAT[:4]),
    ],
)
def test_training_files_import_as_they_are(lab, endpoint, record, sent):
    lab.write("rows.jsonl", json.dumps(record) + "\n")
    suite = '[data.rows]\npath = "rows.jsonl"\n[suites.s]\nkind = "keyed"\ndata = "rows"\n'
    lab.declare(suite, endpoint.model(), gate(["hosted"], ["s.match >= 100%"]))
    endpoint.script = lambda body: "as4"
    lab("gate", "g")
    assert endpoint.requests[0]["messages"] == sent


def test_a_cell_that_looks_like_a_placeholder_is_not_filled_in(lab):
    odd = "{target} {{note}} {0} \\1 \\g<0> %s"
    lab.table("rows.csv", [{"input": odd, "target": "the key", "note": "{input}"}])
    lab.declare(ROWS, family("template", 'prompt = "{input} / {note}"'))
    assert exported(lab)[0]["prompt"] == odd + " / {input}"
