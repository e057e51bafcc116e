"""Reads a folder or a mirror of documents."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from gatelab.store.corpus.chunks import Document
from gatelab.store.data.formats import TABLE_SUFFIXES, read_sheet
from gatelab.store.data.tables import cell_text
from gatelab.store.errors import LabError, suggest
from gatelab.store.text import read_text

_PAGES = (".md", ".markdown", ".txt", ".rst", ".html", ".htm")

_FRONT_MATTER = re.compile(r"\A---[ \t]*\n((?:(?:#.*|[ \t]*)\n)*[\w-]+:.*\n(?:.*\n)*?)---[ \t]*(?:\n|\Z)")
_UNSEEN = ("script", "style", "nav", "footer", "template", "noscript", "svg", "title")
_BLOCKS = re.compile(r"p|div|h\d|li|tr|br|section|article|blockquote|pre|table|dt|dd")


def document_files(path: Path) -> tuple[list[Path], int]:
    """Return the files that hold documents, and how many others there are."""
    if not path.exists():
        raise LabError(f"{path}: no such folder or file. Check the path.")
    found = [f for f in sorted(path.rglob("*")) if f.is_file() and "/." not in f"/{f.relative_to(path).as_posix()}"]
    found = found if path.is_dir() else [path]
    if not (readable := [file for file in found if file.suffix.lower() in (*_PAGES, *TABLE_SUFFIXES)]):
        raise LabError(f"{path} holds no documents. It takes {', '.join((*_PAGES, *TABLE_SUFFIXES))}.")
    return readable, len(found) - len(readable)


def read_documents(file: Path, top: Path, base_url: str) -> list[Document]:
    """One that gave no text is there too, with none."""
    relative = file.relative_to(top).as_posix() if top.is_dir() else file.name
    by_place = f"{base_url.rstrip('/')}/{relative}" if base_url else relative
    if file.suffix.lower() not in TABLE_SUFFIXES:
        url, title, text = _page(file)
        return [Document(plain_url(urljoin(by_place, url)), title, text)]
    try:
        return [
            Document(plain_url(urljoin(base_url, url) if url[0] == "/" else url), *rest) for url, *rest in _rows(file)
        ]
    except LabError:
        if file == top or file.suffix.lower() != ".json":
            raise
        return [Document(plain_url(by_place), "", "")]  # a mirror's own manifest, say


def plain_url(url: str) -> str:
    """Spell alike the addresses that are one page."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return url
    if not parts.netloc:
        return url
    path = re.sub(r"/(index\.html?)?$", "", parts.path)
    return parts._replace(netloc=parts.netloc.lower(), path=path, fragment="").geturl()


def _rows(file: Path) -> Iterator[tuple[str, str, str]]:
    sheet = read_sheet(file, "url")
    if not (column := next(filter(sheet.has, ("text", "content", "body")), None)):
        raise LabError(f"{file} has no column 'text', so it holds no documents. {suggest('text', sheet.headers)}")
    rows = zip(sheet.column("url"), sheet.optional_column("title"), sheet.column(column), strict=True)
    for index, row in enumerate(rows):
        if not row[0]:
            raise LabError(f"{sheet.place(index)}: the url is empty. Documents are merged by it, so give each one.")
        yield row


def _page(file: Path) -> tuple[str, str, str]:
    text = read_text(file)
    if file.suffix.lower().startswith(".htm"):
        page = _Page()
        page.feed(text)
        page.close()
        paragraphs = (" ".join(part.split()) for part in "".join(page.parts).split("\0"))
        return page.url, cell_text(page.title), cell_text("\n\n".join(filter(None, paragraphs)))
    front = _FRONT_MATTER.match(text := text.lstrip())
    fields = {
        key: value.strip().strip("\"'") for key, value in re.findall(r"(?m)^(\w+):(.*)", front[1] if front else "")
    }
    return fields.get("url", ""), fields.get("title", ""), cell_text(text[front.end() if front else 0 :])


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.url = self.title = ""
        self._within: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "link" and dict(attrs).get("rel") == "canonical":
            self.url = dict(attrs).get("href") or ""
        if tag in ("main", "article", "body"):  # what is still open was never closed
            self._within.clear()
        self._within += [tag] if tag in _UNSEEN else []
        self.parts.append("\0" if _BLOCKS.fullmatch(tag) else " " if tag in ("td", "th") else "")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._within:
            del self._within[self._within.index(tag) :]
        self.parts.append("\0" if _BLOCKS.fullmatch(tag) else "")

    def handle_data(self, data: str) -> None:
        if self._within == ["title"]:
            self.title += data
        elif not self._within:
            self.parts.append(data)
