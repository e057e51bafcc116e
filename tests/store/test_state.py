import sqlite3
import subprocess

import pytest

from gatelab.store.files import staged_folder


def test_state_is_private_and_ignored_by_git(replay, tmp_path):
    state, home = replay.root / ".gatelab", tmp_path / "machine"
    for made_by_hand in (state, home):
        made_by_hand.mkdir(mode=0o755)
    replay("run")
    assert [folder.stat().st_mode & 0o777 for folder in (state, home)] == [0o700, 0o700]
    (home / "anything").touch()
    listing = "git init --quiet && git ls-files --others --exclude-standard"
    seen = subprocess.run(listing, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert sorted(seen.split()) == sorted(f"lab/{path.name}" for path in replay.root.iterdir() if path != state)


def test_a_home_that_holds_other_files_is_left_as_it_is(replay, tmp_path):
    (home := tmp_path / "machine").mkdir(mode=0o755)
    (home / "notes.txt").touch()
    replay("run")
    assert (home.stat().st_mode & 0o777, (home / ".gitignore").exists()) == (0o755, False)


def test_commands_that_start_together_share_one_new_database(replay):
    commands = [replay.start("run") for _ in range(4)]
    assert [(command.communicate()[1].count(b"Error"), command.returncode) for command in commands] == [(0, 0)] * 4


def test_a_newer_or_damaged_database_is_refused_untouched(replay):
    replay("run")
    path = replay.root / ".gatelab/lab.db"
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("insert into _sqlite_migrations (migration_set, name, applied_at) values ('gatelab', 'm999', '')")
    db.close()
    assert "newer gatelab" in replay.refused("jobs")
    for file in path.parent.glob("lab.db*"):
        file.unlink()
    path.write_text("not a database " * 100)
    assert "is damaged" in replay.refused("jobs")
    assert path.read_text().startswith("not a database")


def test_a_damaged_lock_is_never_replaced(replay):
    replay.write("gates.lock", "<<<<<<< HEAD")
    assert "damaged" in replay.refused("run")
    assert (replay.root / "gates.lock").read_text() == "<<<<<<< HEAD"


def test_an_artifact_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(RuntimeError), staged_folder(tmp_path / "made/model") as folder:
        (folder / "half").touch()
        raise RuntimeError
    assert list((tmp_path / "made").iterdir()) == []
    with staged_folder(tmp_path / "made/model") as folder:
        (folder / "whole").touch()
        assert not (tmp_path / "made/model").exists()
    assert (tmp_path / "made/model/whole").exists()
