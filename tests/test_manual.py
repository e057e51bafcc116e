"""The manual and the schema say all that there is, and nothing that there is not."""

import json
import re
import tomllib

import pytest
from jsonschema import Draft7Validator
from pydantic import TypeAdapter

from gatelab.console.cli.main import cli
from gatelab.store.lab.criteria import METRICS, PER_OPTION
from gatelab.store.lab.editors import schema_text
from gatelab.store.lab.schema import Lab
from support import ROOT

FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
PAGES = {str(file.relative_to(ROOT)): file.read_text() for file in FILES}
OF_THE_LAB_FILE = ("lab-file", "backends", "benches", "corpus", "families", "lora", "judges", "scaling")
SHARED_FLAGS = {"--json", "--detach", "--priority", "--fresh", "--fail-fast", "--choice", "--write"}


def code_in(text):
    """Each line of a fenced block, and each inline span."""
    found = re.findall(r"(?s)```\w*\n(.*?)```|`([^`]+)`", text)
    return [line for block, span in found for line in block.splitlines() or [" ".join(span.split())]]


def table_rows(text, heading):
    """The cells of each row, in the tables whose first heading ends so."""
    tables = re.findall(rf"(?mi)^\|[^|\n]*{heading} \|.*\n\|-.*\n((?:\|.*\n)+)", text)
    return [[cell.strip() for cell in row.split("|")[1:]] for table in tables for row in table.splitlines()]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


@pytest.fixture(scope="module")
def schema():
    Draft7Validator.check_schema(made := json.loads(schema_text()))
    return made


def keys_of(schema):
    return [item for table in (schema, *schema["$defs"].values()) for item in table.get("properties", {}).items()]


def test_the_table_of_commands_has_each_command_with_its_own_flags():
    listed = {}
    for usage, does, *_ in table_rows(PAGES["docs/commands.md"], "Command"):
        listed |= dict.fromkeys(re.findall(r"`gatelab (\w+)", usage), flags_in(usage + does) - SHARED_FLAGS)
    assert listed == {name: flags_of(command) - SHARED_FLAGS for name, command in cli.commands.items()}
    assert SHARED_FLAGS | flags_of(cli) <= flags_in(PAGES["docs/commands.md"])


@pytest.mark.parametrize("page", PAGES)
def test_every_command_line_and_recipe_that_a_page_shows_exists(page):
    recipes = re.findall(r"(?m)^([\w-]+)(?: \*args)?:[\w ]*$", (ROOT / "justfile").read_text())
    for code in (line.partition("  #")[0] for line in code_in(PAGES[page])):
        for name, rest in re.findall(r"(?:^|&& |\$\()gatelab (?:-C \S+ )?([a-z]\w*)([^&|>]*)", code):
            assert flags_in(rest) <= flags_of(cli.commands[name]) | {"--help"}, code
        assert set(re.findall(r"\bjustw? ([a-z][\w-]*)", code)) <= set(recipes), code


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in PAGES["README.md"]] == []


def test_the_lab_keys_and_their_defaults_are_those_of_the_manual(schema):
    text, keys = "".join(PAGES[f"docs/{page}.md"] for page in OF_THE_LAB_FILE), keys_of(schema)
    assert {key for key, _ in keys} - set(re.findall(r"\w+", " ".join(code_in(text)))) == set()
    for names, defaults, *_ in table_rows(text, "key"):
        assert set(code_in(names)) <= {key for key, _ in keys}
        for name, default in zip(code_in(names), defaults.split(", "), strict=False):
            possible = [entry.get("default") for key, entry in keys if key == name]
            if re.fullmatch(r"[\d.]+|`(true|false|\"\w+\")`", default) and None not in possible:
                written = json.loads(default.strip("`"))
                assert written in possible or [written] in possible, name


def test_the_metrics_are_those_of_the_manual():
    rows = table_rows(PAGES["docs/evidence.md"], "Suite")
    listed = {name.partition(".")[0] for _, names, *_ in rows for name in code_in(names)}
    assert listed == {*PER_OPTION, *(name for names in METRICS.values() for name in names)}


def test_the_schema_describes_every_key(schema):
    assert [key for key, entry in keys_of(schema) if not entry.get("description")] == []


def test_the_lab_file_and_its_schema_accept_every_example_and_snippet(schema):
    texts = [file.read_text() for file in ROOT.glob("examples/*/lab.toml")]
    texts += [snippet for page in PAGES.values() for snippet in re.findall(r"(?s)```toml\n(.*?)```", page)]
    # A log's signature has a file of its own.
    for written in (tomllib.loads(text) for text in texts if "\npatterns = " not in text):
        Draft7Validator(schema).validate(written)
        # A snippet may name tables that it does not show.
        for section, tables in written.items():
            TypeAdapter(Lab.model_fields[section].annotation).validate_python(tables)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('[data.d]\npath = "d.csv"\ninput = ["a", 2]\ndraw = { train = "80%", test = 0.2 }', True),
        ('[choices.c]\nquestion = "Which?"\noptions = [1, true, "a"]', True),
        ('[models.m]\nbackend = "vllm"\nweights = "w"\nflags = ["--port-x", 1]\nquantize = "nvfp4"', True),
        ('[train.t]\nkind = "lora"\nbase = "b"\ndata = "d"\nmemory = "4GB"\n[benches.b]\nmodels = "t"', True),
        ('[data.d]\npath = "d.csv"\ninputs = "text"', False),
        ('[data.d]\ninput = "text"', False),
        ('[models.m]\nbackend = "transformers"\nweights = "w"\nurl = "http://h"', False),
        ('[candidates.c]\nkind = "prompt"\nmodel = "m"', False),
        ('[benches.b]\nmodels = "m"\nrepeats = 0', False),
    ],
)
def test_the_schema_agrees_with_the_lab_file(schema, text, valid):
    try:
        accepted = bool(Lab.model_validate(written := tomllib.loads(text)))
    except ValueError:
        accepted = False
    assert (accepted, Draft7Validator(schema).is_valid(written)) == (valid, valid)


def test_init_points_editors_at_the_schema(lab, schema):
    lab.table("t.csv", [{"text": f"words {n}", "label": n % 2} for n in range(30)])
    lab("init", "--from", lab.root / "t.csv")
    pointer, text = (lab.root / "lab.toml").read_text().split("\n", 1)
    assert json.loads((lab.root / pointer.removeprefix("#:schema ")).read_text()) == lab("schema").json == schema
    Draft7Validator(schema).validate(tomllib.loads(text))
