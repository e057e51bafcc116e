"""Names weights by what they are: a hub commit or a hash of the files, never a path or a name alone."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gatelab.backends.machine.hashing import Remember, file_hashes, hashes_within
from gatelab.store.content import digest
from gatelab.store.errors import LabError, WorkError, listing
from gatelab.store.text import users_path

ADAPTER_CONFIG = "adapter_config.json"
CONFIG = "config.json"
_ENCODER = re.compile(r"\w*(BertModel|RobertaModel|ForMaskedLM|Classification)")
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_BESIDE_THE_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LEFT_OUT = (".", "checkpoint-")


@dataclass(frozen=True)
class Weights:
    location: str
    """A hub name, ORG/REPOSITORY/FILE.gguf, or an absolute path."""
    content: str
    on_hub: bool
    recipe: str | None = None
    """For weights that gatelab makes: what they are made of, whichever version of a tool makes them."""

    @property
    def revision(self) -> str | None:
        return self.content.partition("/")[0] if self.on_hub else None

    @property
    def identity(self) -> str:
        return self.recipe or self.content

    @property
    def is_gguf(self) -> bool:
        return self.location.lower().endswith(".gguf")

    def require_unchanged(self, remember: Remember, complaint: str | None = None) -> None:
        complaint = complaint or (
            "changed after this job was queued. Run the command again. If it is what a gate has in service, "
            "put the earlier files back, or run `gatelab promote GATE --rollback`."
        )
        if not self.on_hub and not self.recipe and local_weights(Path(self.location), remember) != self:
            raise WorkError(f"{self.location} {complaint}")

    def has(self, file: str) -> bool:
        if not self.on_hub:
            return Path(self.location, file).exists()
        from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache

        if (cached := try_to_load_from_cache(self.location, file, revision=self.revision)) is not None:
            return isinstance(cached, str)  # the cache also knows which files there are not
        with _asking_the_hub(self.location):
            try:
                return bool(hf_hub_download(self.location, file, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return False
            except errors.LocalEntryNotFoundError:  # a mirror's 404 does not say what it is that is missing
                return file in list_repo_files(self.location, revision=self.revision)

    def settings(self, file: str) -> dict[str, Any]:
        """Read a JSON file of the checkpoint, without fetching the rest."""
        path = _hub_file(self.location, file, self.revision) if self.on_hub else Path(self.location, file)
        return read_settings(path)

    def fetch(self) -> Path:
        """Return the folder or the GGUF file, for a program that does not download its own."""
        if not self.on_hub:
            return Path(self.location)
        from huggingface_hub import snapshot_download

        with _asking_the_hub(self.location):
            if self.is_gguf:
                repository, file = _split_hub_file(self.location)
                return next(iter([_hub_file(repository, part, self.revision) for part in _parts(file)]))
            for kind in ("*.safetensors", "*.bin"):
                wanted = {"allow_patterns": [kind, *_BESIDE_THE_WEIGHTS], "ignore_patterns": ["*/*"]}
                folder = Path(snapshot_download(self.location, revision=self.revision, **wanted))  # type: ignore[call-overload]
                if any(folder.glob(kind)):
                    return folder
        raise LabError(f"{self.location} has no weights to download. Check the connection, and the repository's files.")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LabError(f"{path} is not a JSON object ({error}). Save or download it again.") from None


def resolve_weights(root: Path, written: str, remember: Remember) -> Weights:
    path = users_path(root, written)
    if (path / CONFIG).is_file():
        return local_weights(path, remember)
    if path.exists() or written.startswith((".", "/", "~")):
        raise LabError(f"{path} is not a folder with a config.json. Name a transformers checkpoint or a hub model.")
    return _hub_weights(written, CONFIG)


def resolve_language_weights(root: Path, written: str, remember: Remember) -> tuple[Weights, str | None]:
    """Take a checkpoint, a GGUF file or a LoRA adapter. For an adapter, also return the base that it names."""
    path = users_path(root, written)
    if written.partition("@")[0].lower().endswith(".gguf") or path.suffix == ".gguf":
        return _gguf_weights(path, written, remember), None
    if (path / ADAPTER_CONFIG).is_file():
        return _with_its_base(local_weights(path, remember))
    if files := sorted(file.name for file in path.glob("*.gguf") if not (path / CONFIG).exists()):
        raise LabError(f"{path} is a folder. Name a GGUF file in it: {listing(files)}.")
    try:
        weights = resolve_weights(root, written, remember)
    except LabError as no_checkpoint:
        if path.exists() or written.startswith((".", "/", "~")):
            raise
        try:
            return _with_its_base(_hub_weights(written, ADAPTER_CONFIG))
        except LabError:
            raise no_checkpoint from None
    # The commonest mix-up is refused before a job waits for a card. Loading catches the others.
    if _ENCODER.fullmatch(kind := str((weights.settings(CONFIG).get("architectures") or [""])[0])):
        raise LabError(f"{weights.location} is a text encoder ({kind}). Name a chat or text-generation model.")
    return weights, None


def _with_its_base(adapter: Weights) -> tuple[Weights, str]:
    settings = adapter.settings(ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise LabError(f"{adapter.location} is a {settings.get('peft_type')} adapter. Only LoRA adapters are served.")
    base, revision = settings.get("base_model_name_or_path") or "", settings.get("revision")
    return adapter, f"{base}@{revision}" if base and revision else base


def _gguf_weights(path: Path, written: str, remember: Remember) -> Weights:
    if path.is_file():
        with path.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise LabError(f"{path} is not a GGUF file. Download it again; git may have left only a pointer.")
        return local_weights(path, remember)
    name, _, revision = written.partition("@")
    if name.count("/") < 2 or written.startswith((".", "/", "~")) or path.parent.is_dir():
        raise LabError(f"{path}: no such file. A GGUF file on the hub is written ORG/REPOSITORY/FILE.gguf.")
    repository, file = _split_hub_file(name)

    def commit() -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        with _asking_the_hub(name):
            if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision or None), str):
                return Path(cached).parents[file.count("/")].name
            return str(get_hf_file_metadata(hf_hub_url(repository, file, revision=revision or None)).commit_hash)

    return Weights(name, f"{remember(digest('commit', written), commit)}/{file}", on_hub=True)


def _split_hub_file(name: str) -> tuple[str, str]:
    owner, repository, file = name.split("/", 2)
    return f"{owner}/{repository}", file


def _parts(file: str) -> list[str]:
    """A large GGUF model comes in parts, and is named by the first."""
    split = _FIRST_PART.fullmatch(file)
    return [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))] if split else [file]


def files_of(path: Path) -> list[Path]:
    """Return the files of a checkpoint's folder, or the parts of a GGUF file."""
    if not path.is_dir():
        return [path.with_name(part) for part in _parts(path.name)]
    found = []
    # Unlike rglob, this stays out of the folders that a running job is filling, and so cannot trip as they go.
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(_LEFT_OUT)]
        found += [Path(folder, name) for name in names if not name.startswith(_LEFT_OUT)]
    return sorted(filter(Path.is_file, found))


def local_weights(path: Path, remember: Remember) -> Weights:
    if not path.is_dir():
        if lost := next((part for part in files_of(path) if not part.is_file()), None):
            raise LabError(f"{lost} is missing. Restore it.")
        # Not resolved: the hub's cache links a file to a blob with another name.
        return Weights(str(path.absolute()), digest(file_hashes(files_of(path), remember)), False)
    hashes = hashes_within(path, files_of(path), remember)
    return Weights(str(path.resolve()), digest(list(hashes.items())), on_hub=False)


def _hub_weights(written: str, file: str) -> Weights:
    name, _, revision = written.partition("@")
    return Weights(name, _hub_file(name, file, revision or None).parent.name, on_hub=True)


def _hub_file(name: str, file: str, revision: str | None) -> Path:
    """Take the cached commit if there is one, so that a lab works offline and does not drift with the hub."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
    from huggingface_hub import hf_hub_download

    with _asking_the_hub(name):
        return Path(hf_hub_download(name, file, revision=revision))


@contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except errors.GatedRepoError:
        raise LabError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
    except (OSError, ValueError, errors.EntryNotFoundError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        raise LabError(
            f"{name!r} is neither a folder in the lab nor a model that the hub would serve ({type(error).__name__}). "
            "Check the spelling, the connection and the free disk space; a private or gated model needs HF_TOKEN."
        ) from None
