"""Makes docs/console.svg: the console on a lab that has really run, which is the demo unless one is named."""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from gatelab.console.tui.app import Console
from gatelab.store.folder import machine_folder

PICTURE = Path(__file__).parent.parent / "docs/console.svg"


async def scorecard_picture(lab: Path) -> str:
    app = Console(lab)
    async with app.run_test(size=(120, 38)) as pilot, asyncio.timeout(120):
        await pilot.press("3")
        while not (app.stack and app.stack[-1].PLACE == "Scorecards" and app.stack[-1].allows("rows")):
            await pilot.pause(0.1)
        await pilot.press("j", "j")
        await pilot.pause()
        # Without its web fonts, which a page that shows the picture would not load.
        return re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)


def main(lab: Path | None) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not lab:
            lab = Path(folder, "output-mode")
            subprocess.run([Path(sys.executable).with_name("gatelab"), "demo", lab], check=True)
        os.environ["GATELAB_HOME"] = str(machine_folder())  # before the name that it is made of changes
        # The picture is published, and the machine's own name should not be.
        with mock.patch("socket.gethostname", return_value="lab-box"):
            PICTURE.write_text(asyncio.run(scorecard_picture(lab)), encoding="utf-8")
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path, nargs="?")
    main(**vars(parser.parse_args()))
