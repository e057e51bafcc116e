"""Makes any text safe and quick to draw."""

from rich.text import Text

from gatelab.console.exports.document import printable

_MOST_IN_A_CELL = 400
_MOST_ON_A_PAGE = 8000
_STYLES = {
    **dict.fromkeys(("pass", "done", "fresh", "ready", "right", "match", "win"), "green"),
    **dict.fromkeys(("fail", "failed", "invalid", "wrong", "miss", "loss", "looped"), "red"),
    **dict.fromkeys(("undecided", "pending", "stale", "paused", "unscored", "partial"), "yellow"),
    **dict.fromkeys(("running", "queued", "starting", "waiting"), "cyan"),
}


def line(text: str, style: str = "") -> Text:
    return Text(" ".join(printable(text[:_MOST_IN_A_CELL]).split()), style)


def passage(text: str, style: str = "", most: int | None = None) -> Text:
    """A long one loses its middle, since how an answer ends matters as much as how it starts."""
    half = (most or _MOST_ON_A_PAGE) // 2
    if (extra := len(text) - 2 * half) > 0:
        text = f"{text[:half]}\n[{extra:,} characters are not shown]\n{text[-half:]}"
    return Text(printable(text).expandtabs(4), style)


def state(word: str) -> Text:
    return line(word, style_of(word))


def style_of(word: str) -> str:
    return _STYLES.get(word.partition(",")[0], "")


def fitted(text: Text, width: int) -> Text:
    text = Text.assemble(text)
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text


def abridged(name: str, width: int) -> Text:
    """It loses its middle, since a surface or a run's number ends a name, and tells it from the next."""
    text = line(name)
    if text.cell_len <= width:
        return fitted(text, width)
    end = line(text.plain[-(width // 2) :])
    while end.cell_len > width // 2:
        end = line(end.plain[1:])
    return fitted(text, width - end.cell_len).append(end)


def spread(left: Text, right: Text, width: int) -> Text:
    """Where both do not fit, the left one is cut."""
    return Text.assemble(fitted(left, width - right.cell_len - 1), " ", right)
