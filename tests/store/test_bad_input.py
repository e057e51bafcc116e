import math
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatelab.store.errors import LabError
from gatelab.store.lab.criteria import Criterion

TUNED = 'kind = "recorded"\npath = "tuned.csv"'


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("lab.toml", '"requests.csv"', '"request.csv"', ["request.csv: no such file", "'requests.csv'"]),
        ("lab.toml", 'input = "text"', 'input = "txet"', ["requests.csv has no column 'txet'", "'text'"]),
        ("lab.toml", 'column = "rule"', 'column = "rules"', ["[candidates.rule]", "no column 'rules'"]),
        ("lab.toml", 'target = "mode"', 'taget = "mode"', ["lab.toml, [data.requests]", "'taget'", "'target'"]),
        ("lab.toml", 'target = "mode"', "", ["requests.csv, line 2", "has no target"]),
        ("lab.toml", "[gates.v85]", "[gate.v85]", ["unknown key 'gate'", "'gates'"]),
        ("lab.toml", 'kind = "compose"', 'kind = "composed"', ["[candidates.either]", "'compose'"]),
        ("lab.toml", 'control = "rule"', 'control = "rul"', ["[gates.v85] control", "'rule'"]),
        ("lab.toml", 'control = "rule"', "control = rule", ["not valid TOML", "line"]),
        ("lab.toml", 'control = "rule"', f"control = {'[' * 101}{']' * 101}", ["nested more than 100"]),
        ("lab.toml", 'control = "rule"', f"control = {'[' * 9999}", ["nested more than 100"]),
        ("lab.toml", 'of = ["rule", "tuned"]', 'of = ["either"]', ["circle"]),
        ("lab.toml", 'of = ["rule", "tuned"]', "", ["[candidates.either] of", "required"]),
        ("lab.toml", 'prefer = "exact"', 'prefer = "exakt"', ["prefer", "'exact'"]),
        ("lab.toml", "[choices.mode]", "[choices.rule]", ["the same name"]),
        ("lab.toml", "requests:held_out", "requests:heldout", ["'heldout'", "'held_out'"]),
        ("lab.toml", 'target = "mode"', 'target = "mode"\nsealed = ["seeled"]', ["sealed", "'seeled'"]),
        ("lab.toml", 'kind = "choice"', 'kind = "choice"\norders = 0', ["[suites.held_out] orders", "not 0"]),
        ("lab.toml", "accuracy >= 90%", "acuracy >= 90%", ["'acuracy'", "'accuracy'"]),
        ("lab.toml", "accuracy >= 90%", "accuracy >= 90", ["90 is not a share", "%"]),
        ("lab.toml", "accuracy >= 90%", "accuracy => 90%", ["cannot read"]),
        ("lab.toml", "miss.exact", "miss.exakt", ["'exakt'", "'exact'"]),
        (
            "lab.toml",
            TUNED,
            'kind = "prompted"\nmodel = "m"\n[models.m]\nbackend = "transformers"\nweights = "./gone"',
            ["[models.m]", "gone"],
        ),
        (
            "lab.toml",
            TUNED,
            'kind = "prompted"\nmodel = "m"\n[models.m]\nbackend = "transformers"\nweights = "not a name"',
            ["[models.m]", "spelling"],
        ),
        ("lab.toml", TUNED, 'kind = "python"\nfunction = "gone.py:decide"', ["gone.py: no such file"]),
        ("requests.csv", "request 3,exact", "request 3,exakt", ["requests.csv, line 4", "r003", "'exakt'", "'exact'"]),
        ("requests.csv", "r004,", "r002,", ["requests.csv, line 5", "duplicate id 'r002'", "line 3"]),
        ("tuned.csv", "r002,exact action open", "r001,exact action open", ["tuned.csv, line 3", "a second answer"]),
        ("tuned.csv", "r002,exact action open", "r002,exact open", ["tuned.csv", "each option once"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_gets_one_message_before_anything_is_queued_or_locked(replay, file, old, new, said):
    replay.edit(old, new, file)
    result = replay("run", status=2)
    assert [words for words in said if words not in result.err] == [], result.err
    assert (result.out, result.err.count("\n"), replay.jobs()) == ("", 1, [])
    assert not (replay.root / "gates.lock").exists()


def test_a_misspelt_name_and_a_missing_lab(replay):
    assert "Did you mean 'v85'" in replay.refused("gate", "v58")
    (replay.root / "lab.toml").unlink()
    assert "gatelab init" in replay.refused("run")


@settings(derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from(["s.accuracy", "s.miss.a b", "x", " ", ">=", "<", "control", "-", "+", "0.5", "7", "%", "."])
    )
)
def test_a_criterion_is_refused_or_reads_back_the_same(pieces):
    try:
        criterion = Criterion.parse("".join(pieces))
    except LabError:
        return
    assert Criterion.parse(criterion.canonical).canonical == Criterion.parse(str(criterion)).canonical


@settings(derandomize=True, database=None)
@given(st.integers(0, 10_000), st.sampled_from([">=", ">", "<=", "<"]), st.sampled_from(["", "control - ", "control+"]))
def test_a_share_and_its_percentage_are_one_criterion_with_an_exact_edge(points, comparison, lead):
    share, percentage = (
        Criterion.parse(f"s.accuracy{comparison} {lead}{size}")
        for size in (Decimal(points) / 10_000, f"{Decimal(points) / 100} %")
    )
    edge = points / 10_000 * (-1 if "-" in lead else 1)
    assert (share.canonical, share.threshold, share.against_control) == (percentage.canonical, edge, bool(lead))
    held = [share.holds(edge + step) for step in (-1e-6, 0, 1e-6)]
    assert held == ["<" in comparison, "=" in comparison, ">" in comparison]


@settings(derandomize=True, database=None)
@given(
    st.sampled_from(["s.accuracy", "b.decode_tok_s"]),
    st.from_regex(r"(control ?[+-] ?)?0?\.?0{0,9}[0-9]{1,30}%?", fullmatch=True) | st.just("9" * 400) | st.text(),
)
def test_any_bound_is_refused_or_is_finite_and_is_locked_as_it_is(metric, bound):
    try:
        criterion = Criterion.parse(f"{metric} >= {bound}")
    except LabError:
        return
    assert math.isfinite(criterion.threshold)
    locked = float(criterion.canonical.split()[-1].rstrip("%")) / (100 if criterion.metric.is_share else 1)
    assert locked == pytest.approx(abs(criterion.threshold), rel=1e-9)
