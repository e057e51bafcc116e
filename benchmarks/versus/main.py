"""Times gatelab beside its peers, and exits with 1 if any results disagree.

Each peer is tried in several settings, and then takes turns with gatelab in its best.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from races import RACES, SMALL, Given, Race, probing
from timing import Timed, install_peers

from gatelab.backends.machine.cards import best_dtype, usable_cards

_STORED_ANSWERS = 100_000
_MEMORY_SHARE = 0.7


def spread(values: Sequence[float], unit: str) -> str:
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def standing(must: bool, goal: bool) -> str:
    return "meets the goal" if goal else "meets the target, short of the goal" if must else "MISSES the target"


def hold(race: Race, repeats: int) -> bool:
    def counted(timed: Timed) -> float:
        return timed.whole if race.whole else timed.work

    print(f"\n{race.title}")
    tries = {}
    for name, theirs in race.theirs.items():
        tries[name] = theirs()
        print(f"  tried {name}: {counted(tries[name]):.2f} s")
    best = min(tries, key=lambda name: counted(tries[name]))
    # Not its first try again, which was picked for being fast.
    pairs = [(race.ours(), race.theirs[best]()) for _ in range(repeats)]
    for name, side in zip(("gatelab", best), zip(*pairs, strict=True), strict=True):
        apart = "" if race.whole else f"; start-up and loading {median(t.whole - t.work for t in side):.1f} s more"
        print(f"  {name}: {spread([counted(timed) for timed in side], ' s')}{apart}")
    ratios = [counted(theirs) / counted(own) for own, theirs in pairs]
    verdict = standing(median(ratios) >= race.must, median(ratios) >= race.goal)
    print(f"  ratio: {spread(ratios, 'x')}; {verdict} ({race.must}x, {race.goal}x)")
    if race.memory:
        shares = [own.memory / theirs.memory for own, theirs in pairs]
        print(f"  memory: {pairs[0][0].memory / 2**30:.2f} GB, which is {spread(shares, '')} of the peer's")
        print(f"  that {'meets' if median(shares) <= _MEMORY_SHARE else 'MISSES'} the target ({_MEMORY_SHARE})")
    found = [race.compare(own.result, theirs.result) for own, theirs in pairs]
    agrees, how = min(found)
    print(f"  results {'agree' if agrees else 'DISAGREE'}: {how}")
    return agrees


def rerun(scratch: Path, repeats: int) -> bool:
    print(f"\nRerun with nothing stale, {_STORED_ANSWERS:,} stored answers")
    with probing(scratch, _STORED_ANSWERS) as (new_lab, _):
        first = (lab := new_lab()).run("run", loads_models=False)
    again = [lab.run("run", loads_models=False) for _ in range(repeats)]
    seconds = [timed.whole for timed in again]
    print(f"  the first run: {first.whole:.1f} s")
    print(f"  again: {spread(seconds, ' s')}; {standing(median(seconds) <= 1, median(seconds) <= 0.3)} (1 s, 0.3 s)")
    cards = [timed.result["gates"]["g"]["candidates"] for timed in (first, *again)]
    return all(card == cards[0] for card in cards)


def main(names: list[str], repeats: int, seed: int, model: str) -> int:
    if unknown := set(names) - {*RACES, "rerun"}:
        raise SystemExit(f"There is no {min(unknown)}. Choose from: {', '.join(RACES)}, rerun.")
    if names != ["rerun"]:
        install_peers()
    print(f"On {usable_cards()[0].name}, in {best_dtype()}. Medians of {repeats}, with the range.")
    agreed = []
    for name in names or [*RACES, "rerun"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if name == "rerun":
                agreed.append(rerun(Path(folder), repeats))
                continue
            with RACES[name](Path(folder), Given(seed, model)) as race:
                agreed.append(hold(race, repeats))
    return int(not all(agreed))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(RACES)} and rerun. By default, all.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="Draws other rows.")
    parser.add_argument("--model", default=SMALL, help="The language model in process: a hub name or a whole path.")
    sys.exit(main(**vars(parser.parse_args())))
