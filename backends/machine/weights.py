"""Names weights by what they are: a hub commit or a hash of the files, never a path or a name alone."""

import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gatelab.store.content import digest
from gatelab.store.errors import LabError, WorkError
from gatelab.store.files import users_path

_ENCODER = re.compile(rb'"architectures":\s*\[\s*"(\w*(?:BertModel|RobertaModel|ForMaskedLM|Classification))"')
Remember = Callable[[str, Callable[[], str]], str]


@dataclass(frozen=True)
class Weights:
    location: str
    """A hub name or an absolute path."""
    content: str
    on_hub: bool

    @property
    def revision(self) -> str | None:
        return self.content if self.on_hub else None

    def require_unchanged(self, remember: Remember) -> None:
        if not self.on_hub and folder_weights(Path(self.location), remember) != self:
            raise WorkError(f"{self.location} changed after this job was queued. Run the command again.")


def resolve_weights(root: Path, written: str, remember: Remember) -> Weights:
    path = users_path(root, written)
    if (path / "config.json").is_file():
        return folder_weights(path, remember)
    if path.exists() or written.startswith((".", "/", "~")):
        raise LabError(f"{path} is not a folder with a config.json. Name a transformers checkpoint or a hub model.")
    name, _, revision = written.partition("@")
    return Weights(name, _hub_config(name, revision or None).parent.name, on_hub=True)


def require_language_model(weights: Weights) -> None:
    """Refuse the commonest mix-up before a job waits for a card. Loading catches the others."""
    config = (
        _hub_config(weights.location, weights.revision) if weights.on_hub else Path(weights.location, "config.json")
    )
    if found := _ENCODER.search(config.read_bytes()):
        raise LabError(
            f"{weights.location} is a text encoder ({found[1].decode()}). Name a chat or text-generation model."
        )


def folder_weights(folder: Path, remember: Remember) -> Weights:
    hashes = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "checkpoint-")) for part in relative.parts):
            stat = path.stat()
            # ctime catches a rewrite that restored the modification time.
            unchanged = digest("file", stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            hashes.append((relative.as_posix(), remember(unchanged, partial(_hash_file, path))))
    return Weights(str(folder.resolve()), digest(hashes), on_hub=False)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_config(name: str, revision: str | None) -> Path:
    """Take the cached commit if there is one, so that a lab works offline and does not drift with the hub."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            from huggingface_hub.utils.tqdm import disable_progress_bars

            disable_progress_bars()
            logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
            config = hf_hub_download(name, "config.json", revision=revision)
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise LabError(
            f"{name!r} is neither a folder in the lab nor a model that the hub would serve ({type(error).__name__}). "
            "Check the spelling and the connection; a private or gated model needs HF_TOKEN."
        ) from None
    return Path(config)
