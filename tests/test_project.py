"""The package and the recipes keep step with the code."""

import re
import subprocess
import sys
import tomllib

from gatelab.console.cli.main import cli
from support import ROOT


def test_every_subpackage_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        p.parent for top in ("console", "jobs", "backends", "store", "examples") for p in (ROOT / top).rglob("*.py")
    ]
    assert set(listed) == {".".join(["gatelab", *folder.relative_to(ROOT).parts]) for folder in folders}


def test_every_command_has_a_recipe_and_no_recipe_a_command_that_is_gone():
    recipes = re.findall(r"(?m)^(\w+) \*args:\n    @\{\{ gatelab \}\} \1 ", (ROOT / "justfile").read_text())
    assert sorted(recipes) == sorted(cli.commands)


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
