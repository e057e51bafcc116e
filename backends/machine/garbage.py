"""For a short-lived process, whose objects nearly all live until it ends."""

import atexit
import gc


def collect_seldom() -> None:
    gc.set_threshold(200_000, 20, 20)
    atexit.register(gc.freeze)  # or Python would walk through them all once more
