"""What a person has changed between two snapshots, in the names that they know."""

from collections.abc import Mapping, Sequence

from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.lab.references import closure


def differences(then: Snapshot, now: Snapshot) -> list[str]:
    """Only what `now` holds counts, since the earlier one may be of more goals."""
    earlier = then.lab.tables()
    # Every snapshot holds all the data and evictions, whether or not its goals name them.
    used = closure(now.lab, now.lab.runnable())
    changed = [
        f"[{section}.{name}]"
        for section, name, table in now.lab.entries()
        if name in used and table != earlier.get(name)
    ]
    changed += [name for name, text in now.texts.items() if text != then.texts.get(name, text)]
    read: dict[str, Sequence[Mapping[str, object]]] = {
        "the rows of": [{name: data.rows for name, data in each.data.items() if name in used} for each in (then, now)],
        "the documents of": [{name: corpus.version for name, corpus in each.corpora.items()} for each in (then, now)],
        "the options of": [then.options, now.options],
        "the table of": [then.operations, now.operations],
        "the answers of": [then.recorded, now.recorded],
        "the weights of": [{name: weights.content for name, weights in each.weights.items()} for each in (then, now)],
        "the runtime of": [then.runtimes, now.runtimes],
    }
    for what, (before, after) in read.items():
        changed += [f"{what} {name}" for name in after if name in before and before[name] != after[name]]
    return changed
