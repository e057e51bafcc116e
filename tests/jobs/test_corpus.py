"""A corpus in SQLite and in a real Postgres, and a candidate that retrieves from it."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatelab.store.corpus.chunks import Address, Document, chunks_of
from gatelab.store.corpus.documents import read_documents
from gatelab.store.corpus.homes import Passage, State, opened
from gatelab.store.errors import WorkError
from real import require
from support import MINILM, last_text

NOTES = {
    "cats.md": "Cats purr and chase mice around the barn.\n\nA kitten sleeps for most of the day, curled up.",
    "tax.md": "Income tax is due in April each year.\n\nLate returns attract a penalty and interest.",
}


def has_pgvector(binaries):
    shared = subprocess.run([binaries / "pg_config", "--sharedir"], capture_output=True, text=True).stdout
    return Path(shared.strip(), "extension/vector.control").exists()


@pytest.fixture
def postgres(monkeypatch):
    """On a socket in a folder of its own. It refuses to run as root."""
    found = (
        Path(place) for place in os.get_exec_path() if all(Path(place, n).exists() for n in ("initdb", "pg_config"))
    )
    binaries = require(next(filter(has_pgvector, found), None), "Postgres with pgvector")
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # which that other user can reach
    user = pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else os.getuid()
    os.chown(folder, user, -1)

    def run(name, *arguments):
        subprocess.run([binaries / name, "-D", folder / "data", *arguments], user=user, cwd=folder, check=True)

    run("initdb", "--username=lab", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-instructions")
    run("pg_ctl", "start", "--wait", "-l", folder / "log", "-o", f"-c listen_addresses= -k {folder}")
    monkeypatch.setenv("LAB_DATABASE", f"postgresql://lab:hunter2@/postgres?host={folder}")
    yield Address(variable="LAB_DATABASE")
    run("pg_ctl", "stop", "--mode=immediate")
    shutil.rmtree(folder)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def address(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else Address(str(tmp_path / "corpus.db"))


def corpus(lab, address, endpoint):
    (lab.root / "notes").mkdir()
    for name, text in NOTES.items():
        lab.write(f"notes/{name}", text)
    home = f'file = "{address.file}"' if address.file else f'postgres_env = "{address.variable}"'
    reader = '[candidates.reader]\nkind = "prompted"\nmodel = "hosted"\nretrieve = "c"\ntop_k = 1\n'
    lab.declare(
        f'[corpora.c]\npath = "notes"\nembedder = "{MINILM}"\nchunk_size = 60\n{home}', endpoint.model(), reader
    )
    endpoint.script = last_text


def refreshed(lab):
    return lab("run", "c", "--json").json["corpora"]["c"]["changes"]


def held(address):
    with opened(address) as home:
        return {document.url: document.text for document, _ in home.documents()}


def test_a_refresh_merges_by_url_and_a_candidate_retrieves(lab, address, endpoint):
    corpus(lab, address, endpoint)
    answer = lab("ask", "reader", "What if I file late?").out
    assert answer == "Evidence:\n[1] tax.md\nLate returns attract a penalty and interest.\n\nWhat if I file late?\n"
    assert (held(address), refreshed(lab)) == (NOTES, None)

    (lab.root / "notes/cats.md").unlink()
    lab.edit("a penalty and interest", "a fine", "notes/tax.md")
    assert refreshed(lab) == {"added": 0, "changed": 1, "removed": 0, "chunks": 4, "embedded": 1, "cut": 0}
    assert held(address) == NOTES | {"tax.md": NOTES["tax.md"].replace("a penalty and interest", "a fine")}
    lab.edit("chunk_size", "prune = true\nchunk_size")
    assert (refreshed(lab)["removed"], list(held(address))) == (1, ["tax.md"])
    assert b"hunter2" not in lab.stored_bytes()


@pytest.mark.long
def test_another_embedder_does_every_chunk_again_and_an_export_takes_the_corpus(lab, address, endpoint, tmp_path):
    corpus(lab, address, endpoint)
    refreshed(lab)
    (lab.root / "notes/cats.md").unlink()
    lab.edit(MINILM, "distilbert/distilbert-base-uncased")
    assert refreshed(lab)["embedded"] == 4
    with opened(address) as home:
        assert {len(vector) for _, chunks in home.documents() for _, vector in chunks} == {768}
    lab("export", "reader", tmp_path / "out")
    assert held(Address(str(tmp_path / "out/c.db"))) == NOTES

    from gatelab.jobs.api.standalone import Exported

    with Exported(tmp_path / "out") as reader:
        assert "[1] cats.md" in reader.ask(["Cats purr and chase mice."])[0].answer


def test_a_crash_in_the_swap_leaves_the_old_corpus_whole(address):
    def put(text):
        return [(Document("u", "", text), [(text, np.ones(3, np.float32))])]

    with opened(address) as home:
        home.swap(State(), State("1", "e", 9), put("old"), ())
    if not (child := os.fork()):
        with opened(address) as home:
            home._packed = lambda vector: os.kill(os.getpid(), 9)  # after the old rows are deleted
            home.swap(State("1", "e", 9), State("2", "e", 9), put("new"), ())
    assert os.waitpid(child, 0)[1] == 9
    assert held(address) == {"u": "old"}
    with opened(address) as home, pytest.raises(WorkError, match="Something else refreshed"):
        home.swap(State(), State("2", "e", 9), put("new"), ())


def test_a_document_is_never_read_as_sql(address):
    odd = "'); drop table {t}_chunks; -- ? %s \\ :name $1"
    with opened(address) as home:
        home.swap(State(), State("1", odd, 9), [(Document(odd, odd, odd), [(odd, np.ones(3, np.float32))])], [odd])
        assert home.search(np.ones((1, 3), np.float32), 1, "1") == [[Passage(odd, odd, odd)]]
        assert list(home.vectors([odd])) == [odd]


@given(st.text(), st.integers(50, 80))
def test_chunks_reassemble(text, size):
    chunks = chunks_of(text * 9, size)
    assert ("".join(chunks), max(map(len, chunks)) <= size) == (text * 9, True)


def test_a_mirrored_page_is_its_text_under_its_own_url(tmp_path):
    head = '<title>A &amp; B</title><link rel="canonical" href="https://Example.org/a/#top"><style>p {}</style>'
    (tmp_path / "index.html").write_text(f"<head>{head}</head><nav>Home</nav><p>One\n<b>two</b>.</p><p>Three.</p>")
    found = read_documents(tmp_path / "index.html", tmp_path, "")
    assert found == [Document("https://example.org/a", "A & B", "One two.\n\nThree.")]
