"""Reads `lab.toml`, and says in one message what is wrong with it."""

import tomllib
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gatelab.store.errors import LabError, suggest
from gatelab.store.folder import LAB_FILE
from gatelab.store.lab.references import check_references, refusal
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.variation import ARM
from gatelab.store.limits import require_shallow, too_deep
from gatelab.store.text import read_text

_SECTIONS_WITH_KINDS = ("models", "candidates", "families", "train", "suites")


def load_lab(root: Path) -> Lab:
    # Text that is pasted from a web page brings no-break spaces, which TOML refuses and nobody can see.
    text = read_text(root / LAB_FILE).replace("\xa0", " ")
    try:
        written = tomllib.loads(text)
        require_shallow([written], LAB_FILE)
        lab = Lab.model_validate(written)
    except RecursionError:
        raise too_deep(LAB_FILE) from None
    except tomllib.TOMLDecodeError as error:
        raise LabError(f"{LAB_FILE} is not valid TOML: {error}. Mend that line.") from None
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None
    for name in (name for name in written.get("train", ()) if ARM in name):
        raise refusal("[train]", f"the name {name!r} may hold only letters, digits, _ and -.")
    check_references(lab)
    for section, name, table in lab.entries():
        for link in (link for link in lab.links(name, table) if link.role == "weights"):
            other = getattr(lab.tables()[link.target], "weights", None)
            if (root / link.target / "config.json").exists() and other not in (link.target, f"./{link.target}"):
                problem = (
                    f'{link.target!r} is a table and a folder. Write "./{link.target}" for the folder, or rename one.'
                )
                raise refusal(f"[{section}.{name}] {link.key}", problem)
    return lab


def _explain(error: ErrorDetails) -> LabError:
    location = [str(part) for part in error["loc"]]
    table, keys = location[:2], location[2:]
    if table and table[0] in _SECTIONS_WITH_KINDS:
        keys = keys[1:]  # pydantic puts the kind before the key
    context = error.get("ctx", {})
    tag_key = str(context.get("discriminator")).strip("'")
    match error["type"]:
        case "value_error":
            problem = str(context["error"])
        case "missing":
            problem = "this key is required. Add it."
        case "union_tag_invalid":
            valid = context["expected_tags"].replace("'", "").split(", ")
            problem = f"unknown {tag_key} {context['tag']!r}. {suggest(context['tag'], valid)}"
        case "union_tag_not_found":
            problem = f"`{tag_key}` is required. Add it, or mend its spelling."
        case "model_type" | "model_attributes_type" if not keys:
            problem = f"must be a table with a name of its own, such as [{table[0]}.NAME]."
        case _:
            problem = f"{error['msg'].replace('Input should', 'must')}, not {error['input']!r}."
    place = f"[{'.'.join(table)}] {'.'.join(keys[:2] if keys[:1] != ['options'] else keys[:1])}"
    return refusal(place.strip() if table else "top level", problem)
