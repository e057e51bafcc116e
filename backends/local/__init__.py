"""Models that run in this process."""

import os

# Or transformers would download compiled code for some layers, and run it. Some releases read this on import.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
