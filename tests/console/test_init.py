import pytest

from support import unlike


def tickets(lab, text="Summary", label="Team"):
    records = [{"Number": n, text: f"ticket {unlike(n)}", label: f"team {n % 40}", "Group": n % 3} for n in range(400)]
    lab.table("tickets.csv", records)
    return lab.root / "tickets.csv"


@pytest.mark.parametrize(("columns", "options"), [(("Summary", "Team"), ["--target", "team"]), (("text", "label"), [])])
def test_a_table_becomes_a_lab_that_checks_unedited(lab, columns, options):
    assert "40 labels" in lab("init", "--from", tickets(lab, *columns), *options).err
    stale = lab("check", "--json").json["stale"]
    assert sorted(f"{job['kind']} {job['name']}" for job in stale) == [
        "ask tuned",
        "ask words",
        "train tuned",
        "train words",
    ]
    assert "already exists" in lab.refused("init", "--from", lab.root / "tickets.csv")


def test_the_commented_hosted_control_works_and_is_priced(lab):
    lab("init", "--from", tickets(lab, label="label"))
    before, _, hosted = (lab.root / "lab.toml").read_text().partition("# [models.hosted]")
    lab.write(
        "lab.toml",
        before.replace('control = "words"', 'control = "hosted"') + "[models.hosted]" + hosted.replace("\n# ", "\n"),
    )
    found = lab("check", "--json").json
    job = next(job for job in found["stale"] if job["name"] == "hosted")
    assert job["calls"] == 3 * found["data"]["rows"]["splits"]["held_out"]
    assert 0 < job["cost"] == found["cost"] < 1


def test_an_unclear_label_column_is_asked_for(lab):
    lab.table("t.csv", [{"words": unlike(n), "team": n % 3, "urgency": n % 2} for n in range(30)])
    assert "--target" in lab.refused("init", "--from", lab.root / "t.csv")
    lab.table("t.csv", [{"words": unlike(n), "team": n % 3} for n in range(30)])
    assert "the target is team" in lab("init", "--from", lab.root / "t.csv").err


def test_an_example_is_copied_and_overwrites_nothing(lab):
    assert "'output-mode'" in lab.refused("init", "--example", "output_mode")
    lab.write("requests.csv", "mine")
    assert "requests.csv" in lab.refused("init", "--example", "output-mode")
    lab("init", "fresh", "--example", "output-mode")
    assert (lab.root / "fresh/operations.csv").exists()
    assert (lab.root / "requests.csv").read_text() == "mine"
