"""A document as markdown, in which the user's text stays text."""

import re

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, printable

# An underscore inside a word, and a < that opens no tag, are already plain.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|<(?=[A-Za-z/!?])|&(?=#?\w+;)|^[#>+-](?= |#)")


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(text).split()))


def to_markdown(document: Document) -> str:
    blocks = []
    for block in document:
        match block:
            case Heading(text, level):
                blocks.append(f"{'#' * level} {_escaped(text)}")
            case Paragraph(text):
                blocks.append(_escaped(text))
            case Bullets(items):
                blocks.append("\n".join(f"- {_escaped(item)}" for item in items))
            case Table(headers, rows):
                lines = [list(map(_escaped, cells)) for cells in (headers, ["---"] * len(headers), *rows)]
                blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
    return "\n\n".join(blocks) + "\n"
