"""Reads a log's lines for what they are, and picks the likeliest cause of a failure that no signature knows."""

import re
from typing import NamedTuple

LONGEST_LINE = 2000
_CLOCK = r"\d\d:\d\d:\d\d([.,]\d{1,9})?(Z|[+-]\d\d:?\d\d)?"
# What `docker logs -t`, Compose, journald, a kubelet or a logger puts before a line.
_STAMP = re.compile(
    r"^([\w.-]{1,64}[-_]\d{1,3} {1,40}\| )?"
    rf"(\[?(\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d )?{_CLOCK}\]?:? "
    r"(std(out|err) [FP] |\S{1,64} \S{1,64}\[\d{1,10}\]: |[-|] )?)?"
)
_PREFIX = re.compile(
    r"^(\(\w[^()]{0,40} pid=\d+\) |\[rank\d+\]: ?|(ERROR|WARNING|INFO|CRITICAL) [\d-]+ [\d:.]+ \[[^\]]{1,120}\] ?"
    r"|[\d.]{10,16} [DIWE] |\[gatelab\] `[^`]{1,80}` failed: )+"
)
_ONLY_A_WARNING = re.compile(r"\b(WARNING|WARN|INFO|\w+Warning)\b|^warning: |^[\d.]+ [IW] ")
_WRAPPER = re.compile(
    r"Engine core initialization failed|Worker failed with error|failed to load model|exiting due to|See root cause"
    r"|EngineCore failed to start|WorkerProc initialization failed|^Traceback|^\s|^\[gatelab\]|failed to create context"
    r"|error while fitting|error encountered while trying to fit|for the root cause|Failed with result '"
    r"|^(See|Run|Try) .{1,80}--help|^usage: ",
    re.IGNORECASE,
)
_AT_WORK = re.compile(r'startup complete|server is listening|" 200\b|done request: .{1,120} 200$|^\[gatelab\] Ready')
# The likeliest kind of line first.
_SUSPECTS = (
    re.compile(r"^[\w.]{0,200}(Error|Exception)\b"),
    re.compile(
        r"\b(error|fatal|panic|assert|segmentation fault|illegal instruction|core dumped|aborted|killed)", re.IGNORECASE
    ),
    re.compile(r"\b(failed|cannot|unable|invalid|unknown|unsupported|not found|denied|no such)", re.IGNORECASE),
)
# More than a server prints on its way down, tracebacks aside.
_LAST_WORDS = 50


class Line(NamedTuple):
    number: int
    text: str
    """Without its time and its process."""
    is_warning: bool

    @classmethod
    def of(cls, number: int, written: str) -> "Line":
        unstamped = _STAMP.sub("", written[:LONGEST_LINE], count=1)
        return cls(number, _PREFIX.sub("", unstamped), bool(_ONLY_A_WARNING.search(unstamped)))

    @property
    def may_be_the_cause(self) -> bool:
        return not self.is_warning and not _WRAPPER.search(self.text)


class Log:
    def __init__(self, text: str) -> None:
        lines = (Line.of(number, line) for number, line in enumerate(text.split("\n"), 1))
        self._lines = [line for line in lines if line.text.strip()]
        self._last_at_work = next((line.number for line in reversed(self._lines) if _AT_WORK.search(line.text)), 0)
        last_words = [line.number for line in self._lines if not line.text[0].isspace()][-_LAST_WORDS:]
        self._last_words_from = min(last_words, default=0)

    def is_outlived(self, number: int) -> bool:
        """Say whether the program worked after this line, and went on for long."""
        return number < min(self._last_at_work, self._last_words_from)

    def suspect(self) -> Line | None:
        """Return the likeliest of the lines that read as errors, the latest stretch of the log first."""
        causes = [line for line in reversed(self._lines) if not self.is_outlived(line.number) and line.may_be_the_cause]
        for since in (max(self._last_at_work, self._last_words_from), self._last_words_from, 0):
            for kind in _SUSPECTS:
                if found := next((line for line in causes if line.number >= since and kind.search(line.text)), None):
                    return found
        return None

    def last_line(self) -> Line | None:
        said = (line for line in reversed(self._lines) if line.may_be_the_cause and not self.is_outlived(line.number))
        return next(said, self._lines[-1] if self._lines else None)
