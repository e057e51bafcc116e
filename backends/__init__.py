"""How a model is loaded and asked. Knows no rows or gates."""

import os

# The hub's client overflows on a wait of more than 24 days, which is how a mirror's users say that they have no limit.
_LONGEST_WAIT = 86_400
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), _LONGEST_WAIT))
