"""A backend that takes a row's bare text, with no prompt around it."""

from abc import abstractmethod
from collections.abc import Sequence

from gatelab.backends.protocol import Backend, Frame, Request, Sink, TimedSink
from gatelab.store.records import Reply

_ROWS_AT_ONCE = 256


class Classifier(Backend):
    @abstractmethod
    def reply_to(self, texts: list[str], frame: Frame) -> list[Reply]: ...

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        timed = TimedSink(sink)
        by_frame: dict[str, list[int]] = {}
        for index in sorted(range(len(requests)), key=lambda index: len(requests[index].text)):
            by_frame.setdefault(requests[index].frame.key, []).append(index)
        for indices in by_frame.values():
            for start in range(0, len(indices), _ROWS_AT_ONCE):
                chunk = indices[start : start + _ROWS_AT_ONCE]
                replies = self.reply_to([requests[index].text for index in chunk], requests[chunk[0]].frame)
                timed(list(zip(chunk, replies, strict=True)))
