"""What gatelab makes is listed with its hashes, so that a damaged file is never taken for the model that was made."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from gatelab.backends.machine.hashing import Remember, file_hashes, hashes_within
from gatelab.backends.machine.weights import Weights
from gatelab.store.errors import LabError
from gatelab.store.files import made_once

# Hidden, so that it is no part of the weights' own hash.
_LIST = ".hashes.json"
_HASHES = TypeAdapter(dict[str, str])


class Damaged(LabError):
    pass


@contextmanager
def made_artifact(final: Path, remember: Remember) -> Iterator[Path | None]:
    """As `made_once`."""
    with made_once(final) as staging:
        yield staging
        if staging:
            (staging / _LIST).unlink(missing_ok=True)  # a conversion may have copied its source's
            files = [file for file in sorted(staging.rglob("*")) if file.is_file()]
            (staging / _LIST).write_text(json.dumps(hashes_within(staging, files, remember)))


def require_intact(folder: Path, remember: Remember) -> None:
    if damaged := _first_damaged(folder, remember):
        raise Damaged(f"{damaged} is damaged or missing. Restore it, or delete {folder} to have it made again.")


def require_as_made(weights: Weights, remember: Remember) -> None:
    """Weights that are not of gatelab's making pass."""
    if weights.recipe:
        require_intact(Path(weights.location).parent if weights.is_gguf else Path(weights.location), remember)


def _first_damaged(folder: Path, remember: Remember) -> Path | None:
    try:
        hashes = _HASHES.validate_json((folder / _LIST).read_bytes())
    except FileNotFoundError:  # not made yet, or by a release that kept no list
        return None
    except ValueError:
        return folder / _LIST
    files = {folder / name: made for name, made in hashes.items()}
    if lost := next((file for file in files if not file.is_file()), None):
        return lost
    now = dict(zip(files, file_hashes(list(files), remember), strict=True))
    return next((file for file, made in files.items() if now[file] != made), None)
