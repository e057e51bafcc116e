"""Compares a bench's decode speed with llama-server's own timings of the same requests. Fails beyond 3%."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LAB = """\
[models.timed]
backend = "llama-server"
weights = "{weights}"
quantize = "{quantize}"

[benches.speed]
models = "timed"
tokens = {tokens}
repeats = {repeats}
prompt_tokens = 0
concurrency = 1
"""
TOLERANCE = 0.03


def main(**settings: object) -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "lab.toml").write_text(LAB.format(**settings))
        command = [Path(sys.executable).with_name("gatelab"), "bench", "speed", "--json"]
        env = os.environ | {"GATELAB_HOME": f"{folder}/machine"}
        printed = subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout
    found = json.loads(printed)["models"]["timed"]
    ours, theirs = found["decode_tok_s"], found["server_decode_tok_s"]
    for name, spread in (("gatelab", ours), (found["runtime"], theirs)):
        print(f"{name}: {spread['median']:.2f} tok/s ({spread['low']:.2f} to {spread['high']:.2f})")
    gap = ours["median"] / theirs["median"] - 1
    print(f"They differ by {gap:+.2%}.")
    return int(abs(gap) > TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="Q8_0")
    parser.add_argument("--tokens", type=int, default=700)
    parser.add_argument("--repeats", type=int, default=3)
    sys.exit(main(**vars(parser.parse_args())))
