"""Rules, functions and compositions. A Python function stands where probabilities must be known exactly."""

import pytest

from gatelab.jobs.api.standalone import Exported
from support import MINILM, MODE, ROWS, choice_suite, gate, last_text, recorded, unlike

OPERATIONS = """\
    operation,option,description,examples
    bank_balance,exact,How much money is in an account,what is my balance | how much is in checking
    set_alarm,action,Set an alarm,wake me at six | set an alarm for noon
    recipe_ideas,open,Suggest something to cook,what should I cook tonight | ideas for a vegan dinner
    weather,exact,The weather forecast,will it rain today | how hot is it outside
    """
REQUESTS = [
    {"input": "tell me the balance of my savings account", "target": "exact", "group": "bank_balance"},
    {"input": "please set my alarm for 7 in the morning", "target": "action", "group": "set_alarm"},
    {"input": "suggest a dinner that I could cook", "target": "open", "group": "recipe_ideas"},
    {"input": "the quarterly sonnet of medieval plumbing", "target": "open", "group": "unlisted"},
]


def python(name):
    return f'[candidates.{name}]\nkind = "python"\nfunction = "mine.py:{name}"\n'


def rule(stem):
    return f'[candidates.rule]\nkind = "rule"\ntable = "operations.csv"\nstem = "{stem}"\n'


def shares(entry, *names):
    return [entry["metrics"][f"s.{name}"]["value"] for name in names]


@pytest.fixture
def rule_lab(lab):
    lab.write("operations.csv", OPERATIONS)
    lab.table("rows.csv", REQUESTS)
    return lambda *parts: lab.declare(ROWS, MODE, choice_suite(), gate(["rule"], ["s.accuracy >= 50%"]), *parts)


def test_a_rule_abstains_when_nothing_matches_and_a_new_operation_needs_no_training(lab, rule_lab):
    rule_lab(rule(MINILM))
    assert shares(lab.card()["candidates"]["rule"], "accuracy", "coverage", "accuracy_withheld") == [0.75, 0.75, 0]
    lab.write("operations.csv", OPERATIONS + "poems,open,Write a sonnet,a medieval poem about plumbing | some verse\n")
    assert lab("ask", "rule", REQUESTS[3]["input"]).out == "open\n"


def test_a_function_can_be_the_stem_and_is_keyed_by_its_file(lab, rule_lab):
    lab.write("mine.py", "def stem(text):\n    return 'bank_balance' if 'balance' in text else None\n")
    rule_lab(rule("stem"), python("stem"))
    assert shares(lab.card()["candidates"]["rule"], "accuracy", "coverage", "coverage_withheld") == [0.25, 0.25, 0]
    lab.edit("None", "1 / 0", "mine.py")
    assert lab.card()["candidates"]["rule"]["metrics"]["s.accuracy"]["unscored"] == 3
    assert "ZeroDivisionError" in lab("logs").out


def test_a_language_model_as_the_stem_is_not_offered_a_withheld_operation(lab, rule_lab, endpoint):
    def script(body):
        offered = body["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"]
        own = next(row["group"] for row in REQUESTS if row["input"] in last_text(body))
        return own if own in offered else "none_of_these"

    endpoint.script = script
    rule_lab(rule("hosted"), endpoint.model())
    assert shares(lab.card()["candidates"]["rule"], "accuracy", "coverage_withheld") == [0.75, 0]
    assert len(endpoint.requests) == 4 + 3


def test_a_rule_that_has_a_gates_row_as_an_example_is_undecided(lab, rule_lab):
    lab.write("mine.py", "def stem(text):\n    return 'weather'\n")
    rule_lab(rule("stem"), python("stem"))
    lab.edit("what is my balance", "Tell me the balance of my savings accounts!", "operations.csv")
    entry = lab("gate", "g", "--json", status=3).json["candidates"]["rule"]
    assert "has as examples, 1 of the rows" in entry["reasons"][0]


# Each row starts with the probability that the function gives to "exact".
BY_NUMBER = """
    def model(text):
        exact = float(text.split()[0])
        return {"exact": exact, "open": 1 - exact}

    def even(text):
        return {"exact": 0.2, "open": 0.8}
    """


def numbered(chances, target, split="held_out"):
    return [{"input": f"{chance} {unlike(f'{split}{chance}')}", "target": target, "split": split} for chance in chances]


def compose(settings, of='["model"]'):
    return f'[candidates.c]\nkind = "compose"\nof = {of}\n{settings}\n'


def test_a_threshold_is_calibrated_on_dev_rows_and_exported_as_a_number(lab, tmp_path):
    lab.write("mine.py", BY_NUMBER)
    dev = numbered([n / 20 for n in range(1, 20)], "exact", "dev")
    held_out = numbered([0.09, 0.11, 0.7], "exact") + numbered([0.01], "open")
    lab.table("rows.csv", [*dev, held_out[0] | {"split": "dev"}, *held_out])  # the repeat is left out
    guarded = compose('prefer = "exact"\nmax_miss = "10%"\ncalibrate = "rows:dev"')
    lab.declare(
        ROWS, MODE, choice_suite("rows:held_out"), python("model"), guarded, gate(["c", "model"], ["s.accuracy > 0"])
    )
    entries = lab.card()["candidates"]
    assert entries["c"]["verdict"] == "pass"
    assert [shares(entries[name], "miss.exact", "recall.open") for name in ("c", "model")] == [[1 / 3, 1], [2 / 3, 1]]

    lab("export", "c", tmp_path / "out")
    assert "threshold = 0.1\n" in (tmp_path / "out/lab.toml").read_text()
    assert [result.answer for result in Exported(tmp_path / "out").ask(["0.11", "0.09"])] == ["exact", "open"]

    lab.edit('"10%"', '"1%"')
    assert "takes 99 rows whose target is exact" in lab.refused("gate", "g")
    lab.edit('"1%"\ncalibrate = "rows:dev"', '"50%"\ncalibrate = "rows"')
    assert "Calibrate on dev rows" in lab.refused("gate", "g")


def test_a_blend_is_a_weighted_geometric_mean(lab):
    lab.write("mine.py", BY_NUMBER)
    lab.declare(MODE, python("model"), python("even"), compose("blend = [2, 1]", '["model", "even"]'))
    odds = (0.8 / 0.2) ** (2 / 3) * (0.2 / 0.8) ** (1 / 3)
    said = lab("ask", "c", "0.8", "--json").json[0]
    assert (said["answer"], said["probabilities"]["exact"]) == ("exact", pytest.approx(odds / (1 + odds), abs=1e-4))


def test_a_cascade_hands_on_only_the_unsure_rows(lab, endpoint):
    lab.write("mine.py", BY_NUMBER)
    lab.table("rows.csv", numbered([0.95, 0.9, 0.6, 0.3], "exact"))
    cascade = compose("unsure_below = 0.8", '["model", "hosted"]')
    hosted = endpoint.model(extra="price = { input = 10, output = 100 }")
    lab.declare(
        ROWS,
        MODE,
        choice_suite(extra="orders = 1"),
        python("model"),
        hosted,
        cascade,
        gate(["c"], ["s.handed_on <= 50%"]),
    )
    assert shares(lab.card()["candidates"]["c"], "accuracy", "handed_on", "cost_per_1k") == [1, 0.5, 1]
    assert sorted(last_text(body).split()[1] for body in endpoint.requests) == ["0.3", "0.6"]


def test_asking_by_a_gates_name_uses_what_was_promoted_as_it_was(lab):
    lab.write("beside.py", "ANSWER = 'exact'")
    lab.write("mine.py", "import beside\ndef mine(text):\n    return beside.ANSWER\n")
    lab.table("rows.csv", [{"input": f"row {n}", "target": "exact", "k": "open"} for n in range(12)])
    lab.declare(ROWS, MODE, choice_suite(), recorded("k"), python("mine"), gate(["mine"], ["s.accuracy >= 0"], "k"))
    lab("gate", "g")
    lab("promote")
    lab.edit("beside.ANSWER", "'action'", "mine.py")
    assert (lab("ask", "g", "new text").out, lab("ask", "mine", stdin="new text").out) == ("exact\n", "action\n")
    assert lab.card()["candidates"]["mine"]["versus_service"]["lost"] == 12
    assert lab("ask", "g", "--table", lab.root / "rows.csv").out.splitlines()[1] == "1,row 0,exact,,"


def test_two_exports_of_one_function_do_not_share_their_globals(lab, tmp_path):
    lab.declare(MODE, python("mine"))
    for answer in ("exact", "open"):
        lab.write("mine.py", f"ANSWER = {answer!r}\ndef mine(text):\n    return ANSWER\n")
        lab("export", "mine", tmp_path / answer)
    first, second = Exported(tmp_path / "exact"), Exported(tmp_path / "open")
    assert [export.ask(["text"])[0].answer for export in (first, second, first)] == ["exact", "open", "exact"]


def test_a_rule_that_abstains_still_leans_in_a_blend(lab):
    lab.write("operations.csv", OPERATIONS)
    lab.write(
        "mine.py", "def stem(text):\n    return {'none_of_these': 0.9, 'weather': 0.099, 'recipe_ideas': 0.001}\n"
    )
    lab.write("other.py", BY_NUMBER)
    even = python("even").replace("mine.py", "other.py")
    lab.declare(MODE, python("stem"), rule("stem"), even, compose("blend = [1, 1]", '["rule", "even"]'))
    assert [lab("ask", name, "text").out for name in ("rule", "even", "c")] == ["(abstains)\n", "open\n", "exact\n"]
