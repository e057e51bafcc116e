"""The Textual console."""

import os

# Textual reads this as it is imported. By default it waits 100 ms for what may follow an Esc, which can be felt.
os.environ.setdefault("ESCDELAY", "25")
