"""gatelab as others get it: from a wheel or a git URL, in an environment of its own, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from support import ROOT, Lab

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
FOLDERS = ("backends", "console", "examples", "jobs", "store")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("install"))
    shutil.rmtree(folder)  # pytest would keep a copy of torch for each of its last runs


@pytest.fixture(scope="module")
def repository(place):
    """The working tree as a commit, without what git ignores, which setuptools would take from an earlier build."""
    folder = place / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-mt"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def python(place):
    run(sys.executable, "-m", "venv", "environment", cwd=place)
    return place / "environment/bin/python"


@pytest.fixture(scope="module")
def wheel(place, repository, python):
    run(python, "-m", "pip", "wheel", "--no-deps", repository, cwd=place)
    return next(place.glob("gatelab-*.whl"))


def install(python, source):
    run(python, "-m", "pip", "uninstall", "--yes", "gatelab", cwd=python.parent)
    run(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", source, cwd=python.parent)
    return python.with_name("gatelab")


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel, repository):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {f"gatelab/{name}" for name in run("git", "ls-files", *FOLDERS, cwd=repository).splitlines()}


def test_from_a_git_url_it_starts_a_lab_and_gates(python, repository, lab):
    gatelab = install(python, f"git+{repository.as_uri()}")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(gatelab, "--version", cwd=lab.root) == f"gatelab, version {version}\n"
    for example in (ROOT / "examples").glob("*/lab.toml"):
        run(gatelab, "init", example.parent.name, "--example", example.parent.name, cwd=lab.root)
    shutil.copytree(ROOT / "tests/replay", lab.root, dirs_exist_ok=True)
    assert json.loads(run(gatelab, "run", "--json", cwd=lab.root))["gates"]["v85"]["in_service"] == "rule"
    # Every module imports with the dependencies that the package declares.
    program = (
        "import importlib, pkgutil, gatelab\n"
        "for module in pkgutil.walk_packages(gatelab.__path__, 'gatelab.'):\n"
        "    try: importlib.import_module(module.name)\n"
        "    except ModuleNotFoundError as error: print(error.name)"
    )
    assert set(run(python, "-c", program, cwd=lab.root).split()) <= {"llama_cpp", "ray"}


def test_from_the_wheel_the_demo_runs(python, wheel, tmp_path):
    gatelab, demo = install(python, wheel), Lab(tmp_path / "gatelab-demo")
    try:
        (card,) = json.loads(run(gatelab, "demo", "--json", cwd=tmp_path))["gates"].values()
    finally:
        demo.kill()
    assert (card["provisional"], len(card["candidates"]) > 1) == (False, True)
    assert [entry["unscored"] for entry in card["candidates"].values() if entry["unscored"]] == []


def test_a_missing_extra_names_a_command_that_installs_it(python, wheel, lab):
    gatelab = install(python, wheel)
    lab.table("rows.csv", [{"input": text, "target": text} for text in "ab"])
    lab.declare(
        '[data.rows]\npath = "rows.csv"\n[choices.c]\nquestion = "Which?"\noptions = "rows"',
        '[train.t]\nkind = "words"\ndata = "rows"\nchoice = "c"\n[ray]\naddress = "ray://127.0.0.1"',
    )
    refused = subprocess.run([gatelab, "check"], cwd=lab.root, capture_output=True, text=True)
    assert refused.returncode == 2
    run("sh", "-c", refused.stderr.split("`")[1], cwd=lab.root)
    run(gatelab, "check", cwd=lab.root)  # which only plans, and so starts no Ray
