"""A function of the user's, asked like a model."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from gatelab.backends.protocol import NO_MATCH, Backend, Request, Sink, TimedSink
from gatelab.backends.replies import as_choice, named_option, written_reply
from gatelab.store.content import digest
from gatelab.store.errors import LabError
from gatelab.store.records import Reply


class FunctionBackend(Backend):
    def __init__(self, file: Path, source: str, function: str) -> None:
        # The source as it was submitted runs, not the file as it is now.
        module = ModuleType(f"gatelab_user_{digest(str(file), source)}")
        sys.modules[module.__name__] = module
        module.__file__ = str(file)
        sys.path.insert(0, str(file.parent))
        try:
            exec(compile(source, file, "exec"), module.__dict__)
            self._function = getattr(module, function)
        except (Exception, SystemExit) as error:
            raise LabError(f"Cannot load {file.name}:{function}: {error!r}. Mend the file.") from error

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        timed = TimedSink(sink)
        for index, request in enumerate(requests):
            try:
                reply = _read(self._function(request.text), request.frame.names)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                # It may have called a service that was down, so a later run tries again.
                reply = Reply(cause=f"the function raised {type(error).__name__}", transient=True)
            timed([(index, reply)])

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        self.choose(requests, sink)


def _read(result: object, names: Sequence[str]) -> Reply:
    if result is None:
        return Reply()
    if names and isinstance(result, Mapping):
        shares = {named_option(str(name), names): float(share) for name, share in result.items()}
        if (total := sum(shares.get(name, 0.0) for name in names)) > 0 and (None not in shares or NO_MATCH in names):
            return Reply.likeliest({name: shares.get(name, 0.0) / total for name in names})
    reply = written_reply(str(result))
    return as_choice(reply, names) if names else reply
