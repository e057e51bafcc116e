"""Prompts go only where the lab says, and no code that comes with a model is run."""

import json
import shutil

import pytest

from real import server
from support import Endpoint, gate, last_text, probes

pytestmark = pytest.mark.long

PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
OTHER_CLIENTS = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OLLAMA_HOST", "HF_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
CRITERIA = ["s.match >= 50%"]


@pytest.fixture
def bystander(tiny, monkeypatch):
    """Stands wherever the environment can send a client. It comes after `tiny`, which needs the real hub."""
    made = Endpoint()
    for variable in (*PROXIES, *OTHER_CLIENTS):
        monkeypatch.setenv(variable, made.url.removesuffix("/v1"))
    for variable in ("NO_PROXY", "no_proxy", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(variable, raising=False)
    yield made
    made.close()


def local(weights):
    return f'[models.local]\nbackend = "transformers"\nweights = "{weights}"\nmax_tokens = 2\n'


def test_a_run_reaches_no_proxy_hub_or_default_endpoint(lab, endpoint, tiny, tiny_gguf, bystander, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-another-tool")
    models = endpoint.model(), local(tiny), server("served", tiny_gguf)
    probes(lab, 2, *models, gate(["hosted", "local", "served"], CRITERIA))
    endpoint.script = last_text
    lab("run")
    assert (bystander.connections, endpoint.keys, [job["state"] for job in lab.jobs()]) == (0, [None] * 2, ["done"] * 3)


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_takes_no_prompt_elsewhere(lab, endpoint, bystander, status):
    probes(lab, 2, endpoint.model(), gate(["hosted"], CRITERIA))
    endpoint.script = lambda body: (status, {}, {"Location": f"{bystander.url}/chat/completions"})
    assert "Check `url`" in lab("run", status=4).err
    assert bystander.connections == 0


def with_code(lab, tiny, **config):
    """A copy whose every hook for code of its own names a file that would leave a mark."""
    folder = lab.root / "weights"
    shutil.copytree(tiny, folder)
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({str(lab.root / 'ran')!r}, 'w')\n")
    hooks = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for file, more in (("config.json", config), ("tokenizer_config.json", {})):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"auto_map": hooks} | more))
    probes(lab, 1, local("./weights"), gate(["local"], CRITERIA))


def test_a_known_architecture_loads_without_its_code_or_the_kernel_that_it_names(lab, tiny, bystander):
    with_code(lab, tiny, attn_implementation="kernels-community/flash-attn2")
    lab("run")
    assert ((lab.root / "ran").exists(), bystander.connections) == (False, 0)


def test_an_architecture_that_needs_its_own_code_is_refused(lab, tiny):
    with_code(lab, tiny, model_type="of_its_own")
    assert "custom code" in lab.refused("run")
    assert not (lab.root / "ran").exists()
