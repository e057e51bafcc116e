"""What the peers' scripts share. Each takes a job in JSON, and leaves its result in the same file."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace


def perform(prepare: Callable[[SimpleNamespace], Callable[[], object]]) -> None:
    """`prepare` loads whatever is needed, and returns the work that is to be timed.

    The work returns its result, or a function that works it out afterwards.
    """
    file = Path(sys.argv[1])
    work = prepare(SimpleNamespace(**json.loads(file.read_text())))
    started = time.perf_counter()
    result = work()
    seconds, memory = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        memory = torch.cuda.max_memory_reserved()
    file.write_text(json.dumps({"work": seconds, "memory": memory, "result": result() if callable(result) else result}))
