"""A step's layer on top of another environment, with real pip and wheels that are made here."""

import subprocess
import sys
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from gatelab.backends.elsewhere.steps import Step, run_step
from gatelab.store.errors import LabError
from gatelab.store.lab.models import Place

REPORT = "import torch\ndef report(out, progress): (out / 'torch').write_text(torch.VERSION)"


def wheel(folder, name, version, source, needs=None):
    with ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info, requires = f"{name}-{version}.dist-info", f"Requires-Dist: {needs}\n" if needs else ""
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def test_a_layer_keeps_the_environments_torch_unless_any_will_do(tmp_path, monkeypatch):
    (wheels := tmp_path / "wheels").mkdir(), (out := tmp_path / "out").mkdir()
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels, "XDG_CACHE_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    own = wheel(tmp_path, "torch", "2.10.0a0+b558.nv25.11", "VERSION = 'own'")
    wheel(wheels, "torch", "3.0", "VERSION = 'from the index'")
    wheel(wheels, "tool", "1.0", REPORT, "torch>=2"), wheel(wheels, "tool", "2.0", REPORT, "torch>=3")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", own], check=True)

    def run(requirement, place, **options):
        step = Step(SimpleNamespace(__module__="tool", __name__="report"), {}, requirements=[requirement], **options)
        run_step(step, place, out, lambda *_: None)
        return (out / "torch").read_text()

    named = Place(python=str(tmp_path / "env"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env/bin/python"))
    assert run("tool", named) == "own"
    for place, any_torch in ((named, False), (named, True), (Place(), False)):
        with pytest.raises(LabError, match=r"must keep torch==2\.10"):
            run("tool>=2", place, any_torch_will_do=any_torch)
    assert run("tool>=2", Place(), any_torch_will_do=True) == "from the index"
