"""The Data view, and the reviews."""

import re

from gatelab.jobs.api import reviewing
from gatelab.jobs.api.workspace import Workspace
from support import KEYED, MODE, ROWS, choice_suite, gate, recorded, unlike


def key_for(user, option):
    return re.search(rf"(\d)  {option}", user.screen)[1]


def test_disputes_and_an_audit_take_one_key_a_row_and_undo_leaves_no_trace(lab, console):
    rows = [{"input": f"row {n}", "target": "exact", "alice": "exact", "bob": "exact"} for n in range(6)]
    for row in rows[:2]:
        row["bob"] = "open"
    lab.table("rows.csv", rows)
    ledger = '[labels.ledger]\ndata = "rows"\nchoice = "mode"\nsources = ["alice", "bob"]'
    lab.declare(ROWS, MODE, recorded("alice", "bob"), ledger)

    @console
    async def _(user):
        await user.does("5", r"ledger +6 +66\.7% +66\.7% .* 2 disputed")
        await user.does("\n", "Disputes of ledger: 1 of 2", "Which mode")
        assert not re.search("alice|bob", user.screen)
        await user.does("7", "only 3 options")
        await user.does(key_for(user, "action"), "2 of 2")
        await user.does("n", "2 rows answered")
        await user.does("u", "2 of 2")
        await user.does("q", "1 disputed", "settled 1 dispute")
        await user.does("atwo\n", "not a number of rows")
        await user.does("a2\n", "Audit of ledger: 1 of 2")
        await user.does("s", "2 of 2")
        await user.types(key_for(user, "open"))  # and the console ends at once

    found = lab("label", "ledger", "--json").json
    assert (found["disputed"], found["settled"], found["rejected"]) == (1, 1, 0)
    assert (found["audit"]["rows"], found["audit"]["wrong"]) == (1, 1)


def test_a_family_is_audited_and_the_blind_read_reaches_the_scorecard(lab, console):
    lab.table("pairs.csv", [{"input": unlike(n), "target": f"said {n}"} for n in range(4)])
    lab.table("rows.csv", [{"input": "Why?", "target": "Because", "tuned": "A fine reply", "plain": "A poor reply"}])
    family = '[data.pairs]\npath = "pairs.csv"\n[families.f]\nkind = "template"\ndata = "pairs"'
    lab.declare(ROWS, KEYED, family, recorded("tuned", "plain"), gate(["tuned"], ["s.read >= 100%"], "plain"))
    lab("run")
    assert "fine reply" not in lab("rows", "g", "tuned", "s.match", "--json").out

    @console
    async def _(user):
        await user.does("5", r"f +family +4 +100\.0%", "g +blind read .* 2 answers")
        await user.does("\n", "Audit of f: 1 of 4")
        await user.does(key_for(user, "reject") + "q", r"family +4 +75\.0%", "a person rejected it")
        await user.does("A", "Rejected pairs of f: 1 of 1")
        await user.does(key_for(user, "keep") + "uq", "a person rejected it")
        await user.types("j\n")
        for place in ("1 of 2", "2 of 2"):
            await user.sees(f"Blind read of g: {place}", "A (fine|poor) reply")
            assert not re.search("tuned|plain", user.screen)
            await user.types(key_for(user, "accept" if "fine" in user.screen else "reject"))
        await user.does("q3", r"tuned pass +.*100\.0% pass")
        await user.does("j\n", "A fine reply")

    assert lab("run", "f", "--json").json["families"]["f"]["kept"] == 3


def test_a_person_labels_as_a_source_and_finds_an_option_among_many(lab, console):
    lab.table("rows.csv", [{"input": "a row", "model": "kind11"}])
    choice = f'[choices.c]\nquestion = "Which?"\noptions = {[f"kind{n}" for n in range(12)]}'
    ledger = '[candidates.me]\nkind = "person"\n[labels.ledger]\ndata = "rows"\nchoice = "c"\nsources = ["model", "me"]'
    lab.declare(ROWS, choice, recorded("model"), ledger)

    @console
    async def _(user):
        await user.does("5", "l label")
        await user.does("l", "Labels by me of ledger", "find any of the 12")
        await user.does("/kind11\n", "1 row answered")
        await user.does("q", "1 of 1 row admitted")


def test_a_look_at_a_blind_read_locks_nothing_and_one_that_was_cut_off_leaves_its_gate_stale(lab, console):
    lab.table("rows.csv", [{"input": "Why?", "target": "Because", "tuned": "A fine reply"}])
    lab.declare(ROWS, KEYED, recorded("tuned"), gate(["tuned"], ["s.read >= 100%"]))

    @console
    async def _(user):
        await user.does("5", "1 answers?")
        await user.does("\n", "A fine reply")
        await user.does("q", "To review")

    assert not (lab.root / "gates.lock").exists()
    lab("run")
    assert lab("status", "--json").json[0]["state"] == "fresh"
    workspace = Workspace(lab.root)  # as a console whose line dropped leaves it
    reviewing.record(workspace, *reviewing.items_to_review(workspace, "g", None, None), "accept")

    @console
    async def _(user):
        await user.sees("g +gate +stale", "rulings that its last run did not count")
        await user.does("R", "No job is needed")
        await user.does("y", "g +gate +fresh", "tuned pass")


def test_a_gate_that_is_amended_for_a_settled_dispute_is_stale_until_it_is_run(lab, console):
    rows = [{"input": unlike(n), "alice": "exact", "bob": "exact" if n else "open", "new": "exact"} for n in range(3)]
    lab.table("rows.csv", rows)
    ledger = '[labels.ledger]\ndata = "rows"\nchoice = "mode"\nsources = ["alice", "bob"]'
    ledger += "\nconsensus_only_cap = 1"
    parts = recorded("alice", "bob", "new"), ledger, choice_suite("ledger"), gate(["new"], ["s.accuracy >= 90%"])
    lab.declare(ROWS, MODE, *parts)
    lab("run")

    @console
    async def _(user):
        await user.sees("g +gate +fresh")
        await user.does("5", "1 disputed")
        await user.does("\n", "Which mode")
        await user.does(key_for(user, "open") + "q1", "g +gate +invalid")
        await user.does("jL↓a dispute was settled\n", "g +gate +stale", "Done")
