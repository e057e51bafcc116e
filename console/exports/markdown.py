"""A document as markdown, in which the user's text stays text."""

import re

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, printable

# An underscore inside a word, and a < before a space or a figure, are already plain.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|<(?=[A-Za-z/!?]|\S+@)|&(?=#?\w+;)|(?<!\S)#(?=#*$)")
_OPENS_A_BLOCK = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[#>]|[+-](?: |-|$)))")


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", " ".join(printable(text).split()))


def _prose(text: str) -> str:
    """At the start of a line, it could also pass for a list, a quotation, a heading or a rule."""
    return _OPENS_A_BLOCK.sub(r"\1\\", _escaped(text))


def to_markdown(document: Document) -> str:
    blocks = []
    for block in document:
        match block:
            case Heading(text, level):
                blocks.append(f"{'#' * level} {_escaped(text)}")
            case Paragraph(text):
                blocks.append(_prose(text))
            case Bullets(items):
                blocks.append("\n".join(f"- {_prose(item)}" for item in items))
            case Table(headers, rows):
                lines = [list(map(_escaped, cells)) for cells in (headers, ["---"] * len(headers), *rows)]
                blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
    return "\n\n".join(blocks) + "\n"
