"""The package, the recipes and the manual keep step with the code."""

import re
import subprocess
import sys
import tomllib

from gatelab.console.cli.main import cli
from gatelab.store.lab import generative, models, schema, variation
from gatelab.store.lab.criteria import METRICS
from gatelab.store.lab.fields import Table
from support import ROOT

PAGES = ("lab-file", "backends", "benches", "corpus", "families", "lora", "judges", "scaling")


def test_every_subpackage_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        p.parent for top in ("console", "jobs", "backends", "store", "examples") for p in (ROOT / top).rglob("*.py")
    ]
    assert set(listed) == {".".join(["gatelab", *folder.relative_to(ROOT).parts]) for folder in folders}


def test_every_command_has_a_recipe_and_every_option_is_documented():
    manual, recipes = (ROOT / "docs/commands.md").read_text(), (ROOT / "justfile").read_text()
    for name, command in cli.commands.items():
        assert f"`gatelab {name}" in manual
        assert f"\n{name} *args:" in recipes
        options = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [flag for flag in options if flag not in manual] == []


def test_every_lab_key_and_metric_is_documented():
    tables = [
        table
        for table in (vars(schema) | vars(models) | vars(generative) | vars(variation)).values()
        if isinstance(table, type) and issubclass(table, Table)
    ]
    keys = {key for table in tables for key in table.model_fields}
    code = " ".join(
        re.findall(r"(?s)```.*?```|`[^`]+`", "".join((ROOT / f"docs/{page}.md").read_text() for page in PAGES))
    )
    assert keys - set(re.findall(r"\w+", code)) == set()
    evidence = (ROOT / "docs/evidence.md").read_text()
    assert [name for names in METRICS.values() for name in names if f"`{name}`" not in evidence] == []


def test_a_recipe_works_on_a_lab_in_any_folder(replay):
    just = [sys.executable.rpartition("/")[0] + "/just", "--justfile", ROOT / "justfile"]
    finished = subprocess.run([*just, "gate", "v85"], cwd=replay.root, capture_output=True, text=True)
    assert (finished.returncode, "rule stays in service" in finished.stdout) == (1, True)


def test_planning_loads_no_heavy_library(lab):
    lab("init", "--example", "output-mode")
    program = (
        "import sys; from gatelab.console.cli.main import cli; cli(['check'], standalone_mode=False); "
        "print({'torch', 'transformers', 'sklearn', 'scipy', 'textual', 'aiohttp', 'ray'} & sys.modules.keys())"
    )
    finished = subprocess.run([sys.executable, "-c", program], cwd=lab.root, capture_output=True, text=True)
    assert finished.stdout.endswith("set()\n"), finished
