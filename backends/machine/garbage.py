"""For a short-lived process, whose objects nearly all live until it ends."""

import atexit
import gc


def collect_seldom() -> None:
    gc.set_threshold(200_000, 20, 20)
    atexit.register(gc.freeze)  # or Python would walk through them all once more


def collect_in_full_seldom() -> None:
    """For one that loads a model: walking through all that is imported so far would add a fifth to that.

    Young garbage is collected as often as ever, since it may hold tensors.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 200)
