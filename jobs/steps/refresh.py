"""A corpus refresh: embed what is new, and swap it in at once."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from gatelab.backends.models import Retriever
from gatelab.backends.protocol import Progress
from gatelab.jobs.plan.corpora import ingested, once_refreshed
from gatelab.jobs.plan.places import relative
from gatelab.store.content import digest
from gatelab.store.corpus.chunks import Document, chunks_of
from gatelab.store.corpus.homes import Vector, opened, version_of
from gatelab.store.db.answers import store_reply
from gatelab.store.errors import WorkError
from gatelab.store.records import Reply

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

_AT_ONCE = 256


@dataclass
class Changes:
    """This is stored, so a new field needs a default."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    chunks: int = 0
    embedded: int = 0
    cut: int = 0
    """Chunks that were too long for the embedder, which read only their start."""


@dataclass
class CorpusReport:
    name: str
    documents: int
    repeats: int
    skipped: int
    empty: list[str]
    sealed: int
    changes: Changes | None
    """None where it was up to date."""


@cache
def _changes() -> TypeAdapter[Changes]:
    return TypeAdapter(Changes)


class Refresh:
    def __init__(self, experiment: Experiment, name: str) -> None:
        self.name = name
        self._spec, self._corpus = experiment.lab.corpora[name], experiment.snapshot.corpora[name]
        self._embedder, self._db = experiment.snapshot.weights[self._spec.embedder], experiment.book.db
        address = self._corpus.address
        within_lab = address._replace(file=address.file and relative(address.file, experiment.folder.root))
        self._key = digest("refreshed", within_lab, self._corpus.version)
        self._done = experiment.book.done_in_this_run(self._key) if self._corpus.stale else None
        if self._corpus.stale and not self._done:
            experiment.book.refresh(self._key, self.retriever(1), self.run)

    def retriever(self, count: int) -> Retriever:
        corpus = self._corpus
        return Retriever(self.name, self._embedder, corpus.address, corpus.version, self._spec.query_prefix, count)

    def report(self) -> CorpusReport:
        changes = _changes().validate_json(self._done.text or "") if self._done else None
        facts = self._corpus.model_dump(include={"documents", "repeats", "skipped", "empty"})
        return CorpusReport(self.name, **facts, sealed=len(self._corpus.sealed), changes=changes)

    def run(self, progress: Progress) -> None:
        spec, corpus, changes = self._spec, self._corpus, Changes()
        progress(0, 1, "reading")
        documents = ingested(corpus, spec)
        with opened(corpus.address) as home:
            before, held = home.state(), home.hashes()
            hashes = once_refreshed(spec, held, {url: each.hash for url, each in documents.items()}, set(corpus.sealed))
            drop = held.keys() - hashes.keys()
            if (after := version_of(hashes, corpus.embedding, spec.chunk_size)).version != corpus.version:
                raise WorkError(
                    f"The documents of {self.name} changed after this job was queued. Run the command again."
                )
            put = {url: document for url, document in documents.items() if held.get(url) != document.hash}
            changes.added, changes.removed = len(put.keys() - held.keys()), len(drop)
            changes.changed = len(put) - changes.added
            if before[1:] != after[1:]:  # another model or size, so every document is done again
                put = {kept.url: kept for kept, _ in home.documents() if kept.url not in drop} | put
            chunks = {document: chunks_of(document.text, spec.chunk_size) for document in put.values()}
            texts = {text for own in chunks.values() for text in own}
            vectors = home.vectors(texts) if before.embedding == after.embedding else {}
            vectors |= self._embedded(sorted(texts - vectors.keys(), key=len), changes, progress)
            progress(changes.embedded, changes.embedded, "swapping")
            home.swap(before, after, _with_vectors(chunks, vectors), drop)
            changes.chunks = home.size()
        store_reply(self._db, self._key, Reply(_changes().dump_json(changes).decode()))

    def _embedded(self, texts: list[str], changes: Changes, progress: Progress) -> dict[str, Vector]:
        if not texts:
            return {}
        from gatelab.backends.local.retrieval import Embedding

        embed, vectors = Embedding(self._embedder), dict[str, Vector]()
        for start in range(0, len(texts), _AT_ONCE):
            progress(start, len(texts), "embedding")
            some = texts[start : start + _AT_ONCE]
            found, cut = embed([self._spec.document_prefix + text for text in some])
            vectors |= zip(some, found, strict=True)
            changes.embedded, changes.cut = changes.embedded + len(some), changes.cut + sum(cut)
        return vectors


def _with_vectors(
    chunks: dict[Document, list[str]], vectors: dict[str, Vector]
) -> list[tuple[Document, list[tuple[str, Vector]]]]:
    return [(document, [(text, vectors[text]) for text in own]) for document, own in chunks.items()]
