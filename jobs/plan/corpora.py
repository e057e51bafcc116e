"""Works out what a corpus will hold once it is refreshed, without embedding anything."""

from collections.abc import Container
from functools import partial
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.machine.hashing import file_hash
from gatelab.backends.machine.weights import Weights
from gatelab.jobs.plan.snapshot import FrozenCorpus
from gatelab.store.content import digest
from gatelab.store.corpus.chunks import Address, Document
from gatelab.store.corpus.documents import document_files, read_documents
from gatelab.store.corpus.homes import opened, version_of
from gatelab.store.data.rows import Row
from gatelab.store.data.seals import Seals, text_digest
from gatelab.store.db.connection import remember
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder
from gatelab.store.lab.families import Corpus
from gatelab.store.text import users_path


def freeze_corpus(root: Path, name: str, spec: Corpus, embedder: Weights, seals: Seals, db: Database) -> FrozenCorpus:
    file = users_path(root, spec.file) if spec.file else LabFolder(root).state / "corpora" / f"{name}.db"
    address = Address(None if spec.postgres_env else str(file), spec.postgres_env, spec.table or Address().table)
    top = users_path(root, spec.path) if spec.path else None
    files, skipped = document_files(top) if top else ([], 0)
    found: list[list[str]] = []
    for each in files:
        # Parsing a large mirror for every command would take minutes.
        key = digest("documents", file_hash(each, partial(remember, db)), str(each), str(top), spec.url)
        found += remember(db, key, partial(_hashes, each, top or root, spec.url))
    empty, found = [url for url, content, _ in found if not content], [each for each in found if each[1]]
    fresh = {url: content for url, content, _ in reversed(found)}
    sealed = {url for url, _, text in found if text in seals.digests}
    with opened(address) as home:
        before, held = home.state(), home.hashes()
        if seals.digests:  # a row may have been sealed since its document was stored
            key = digest("sealed documents", before, sorted(seals.digests))
            stored = remember(db, key, lambda: [kept.url for kept, _ in home.documents() if kept.text in seals])
            sealed |= set(stored) - fresh.keys()
    if not (hashes := once_refreshed(spec, held, fresh, sealed)):
        raise LabError(f"there are no documents in {top or address}. Name a folder of them with `path`.")
    state = version_of(hashes, digest(embedder.content, spec.document_prefix), spec.chunk_size)
    return FrozenCorpus(
        address=address,
        folder=top and str(top),
        version=state.version,
        embedding=state.embedding,
        stale=state != before,
        documents=len(hashes),
        repeats=len(found) - len(fresh),
        skipped=skipped,
        empty=empty,
        sealed=sorted(sealed),
    )


def once_refreshed(spec: Corpus, held: dict[str, str], fresh: dict[str, str], sealed: Container[str]) -> dict[str, str]:
    """Take and return the documents' hashes, by URL."""
    wanted = fresh if spec.path and spec.prune else held | fresh
    return {url: content for url, content in wanted.items() if url not in sealed}


def _hashes(file: Path, top: Path, base_url: str) -> list[list[str]]:
    return [[each.url, each.text and each.hash, text_digest(each.text)] for each in read_documents(file, top, base_url)]


def ingested(corpus: FrozenCorpus, spec: Corpus) -> dict[str, Document]:
    """Return the folder's documents by URL. Of several with one URL, the first counts."""
    top = Path(corpus.folder or "")
    files = document_files(top)[0] if corpus.folder else []
    found = [document for file in files for document in read_documents(file, top, spec.url)]
    return {
        document.url: document for document in reversed(found) if document.text and document.url not in corpus.sealed
    }


def document_rows(corpus: FrozenCorpus, spec: Corpus) -> list[Row]:
    documents = ingested(corpus, spec)
    if len(documents) < corpus.documents:
        with opened(corpus.address) as home:
            documents = {
                document.url: document for document, _ in home.documents() if document.url not in corpus.sealed
            } | documents
    return [
        Row(url, text, place=url, cells={"url": url, "title": title}) for url, title, text in sorted(documents.values())
    ]
