"""Fixtures for the real programs: llama.cpp, Podman, Kubernetes, Ollama and vLLM. Each gets state of its own."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import pytest

from gatelab.backends.conversion.making import make
from gatelab.backends.conversion.plan import prepare
from gatelab.backends.machine.weights import resolve_weights
from gatelab.backends.servers.starting import free_port
from gatelab.store.files import made_once
from gatelab.store.lab.models import Place
from support import ROOT, SMOLLM, eventually


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("GATELAB_TEST_ALL") else pytest.skip)(f"{what} is not installed")
    return present


def program(name):
    return require(shutil.which(name), name)


def require_llama_cpp():
    require(find_spec("llama_cpp"), "llama-cpp-python")


def http(port, path, body=None, headers=None):
    """Return the status, which is 0 if nothing listens, and the text."""
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return 0, ""
    finally:
        connection.close()


def chat(port, text, **fields):
    status, payload = http(port, "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields})
    assert status == 200, payload
    return json.loads(payload)


def hub(name):
    return resolve_weights(ROOT, name, lambda key, compute: compute())


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder for all the workers of one test run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base


def _gguf(shared, weights, quantize):
    prepared = prepare(weights, None, quantize, gguf=True, merge=True, artifacts=shared / "made", place=Place())
    for step in prepared.unmade:
        make(step, lambda *_: None)
    return Path(prepared.weights.location)


@pytest.fixture
def smollm_gguf(shared):
    program("llama-quantize")
    return _gguf(shared, hub(SMOLLM), "Q8_0")


@pytest.fixture
def tiny(shared):
    """A random two-layer checkpoint with SmolLM2's tokenizer, for tests that need a server and not sense."""
    with made_once(shared / "tiny") as folder:
        if folder:
            import torch
            import transformers

            torch.manual_seed(0)
            sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
            heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048}
            tokens = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, **tokens))
            model.to(torch.bfloat16).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return shared / "tiny"


@pytest.fixture
def tiny_gguf(shared, tiny):
    return _gguf(shared, hub(str(tiny)), "F32")


def random_adapter(base, folder, **settings):
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    config = transformers.AutoConfig.from_pretrained(base)
    model = getattr(transformers, config.architectures[0]).from_pretrained(base)
    lora = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings)
    tuned = peft.get_peft_model(model, lora)
    tuned.save_pretrained(folder)
    return tuned


def server(name, weights, extra="", backend="llama-server"):
    if backend == "llama-server":
        program("llama-server")
        extra += "" if "flags" in extra else '\nflags = "--threads 1"'
    return f'[models.{name}]\nbackend = "{backend}"\nweights = "{weights}"\nmax_tokens = 8\n{extra}\n'


class Podman:
    """With a store of its own, and images that borrow this machine's programs."""

    def __init__(self, folder):
        self._folder = folder

    def __call__(self, *arguments):
        return subprocess.run(["podman", *arguments], check=True, capture_output=True, text=True).stdout

    def containers(self):
        return self("ps", "--all", "--format", "{{.Names}}").split()

    def image(self, name, script='exec "$@"', entrypoint=("/start.sh",)):
        root = self._folder / name
        for folder in ("tmp", "etc", "usr", "root"):
            (root / folder).mkdir(parents=True)
        for link in ("bin", "lib", "lib64", "sbin"):
            (root / link).symlink_to(f"usr/{link}")
        (root / "start.sh").write_text(f"#!/bin/sh\n{script}\n")
        (root / "start.sh").chmod(0o755)
        with tarfile.open(self._folder / f"{name}.tar", "w") as archive:
            archive.add(root, ".")
        changes = [f"--change=ENTRYPOINT {json.dumps(list(entrypoint))}", f"--change=ENV PATH={os.environ['PATH']}"]
        self("import", "--quiet", *changes, str(self._folder / f"{name}.tar"), f"localhost/{name}:1")
        return f"localhost/{name}:1"


@pytest.fixture
def podman(tmp_path, monkeypatch):
    program("podman"), program("runc")
    servers = filter(None, [shutil.which("llama-server"), os.environ.get("GATELAB_TEST_VLLM")])
    borrowed = {"/usr", sys.prefix, sys.base_prefix, *(str(Path(path).parent.parent) for path in servers)}
    folder = tmp_path / "podman"
    folder.mkdir()
    # A sandbox gives a container no network of its own, and low limits. Podman wants a short path for sockets.
    short = Path(f"/tmp/gatelab-test-{free_port()}")
    (folder / "containers.conf").write_text(
        '[containers]\nnetns = "host"\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
        f"volumes = {json.dumps([f'{path}:{path}:ro' for path in sorted(borrowed)])}\n"
        f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\ntmp_dir = "{short}/tmp"\n'
    )
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{short}/run"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
    yield (made := Podman(folder))
    made("rm", "--all", "--force", "--time", "0")
    shutil.rmtree(short, ignore_errors=True)


@pytest.fixture
def started(tmp_path):
    """Starts programs, and ends them after the test."""
    running = []

    def start(*command, **env):
        with (tmp_path / f"{Path(command[0]).name}.log").open("ab") as log:
            running.append(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | env))
        return running[-1]

    yield start
    for process in reversed(running):
        process.kill()
        process.wait()


@pytest.fixture
def ollama(started, tmp_path, smollm_gguf):
    """Serves SmolLM2 as `small`, with a context of 512."""
    port = free_port()
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    daemon = started(program("ollama"), "serve", **settings)
    eventually(lambda: http(port, "/")[0] == 200)
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    lines = [f"FROM {smollm_gguf}", f'TEMPLATE """{turns}"""', "PARAMETER num_ctx 512", "PARAMETER num_thread 1"]
    system = "SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # its template's default
    (tmp_path / "Modelfile").write_text("\n".join([*lines, system]))
    create = ["ollama", "create", "small", "-f", tmp_path / "Modelfile"]
    subprocess.run(create, env=os.environ | settings, check=True, capture_output=True)
    yield f"http://127.0.0.1:{port}/v1"
    daemon.terminate()  # so that it ends its runner
    daemon.wait()


class Cluster:
    def __init__(self, config):
        self.config = config

    def __call__(self, *arguments, given=None):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.config}.cache", *arguments]
        return subprocess.run(command, input=given and json.dumps(given), capture_output=True, text=True).stdout

    def get(self, workload):
        return json.loads(self("get", workload, "--output=json") or "null")

    def add_workloads(self):
        pod = {"containers": [{"name": "c", "image": "none"}]}
        template = {"metadata": {"labels": {"app": "chat"}}, "spec": pod}
        spec = {"replicas": 2, "selector": {"matchLabels": {"app": "chat"}}, "template": template}
        for kind, version, name, body in (("Deployment", "apps/v1", "chat", spec), ("Pod", "v1", "lone", pod)):
            self("create", "-f-", given={"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": body})
        eventually(lambda: len(self("get", "pods", "-oname").split()) == 3)

    def has_its_workloads(self):
        return self.get("deployment/chat")["spec"]["replicas"] == 2 and bool(self.get("pod/lone"))


@pytest.fixture
def cluster(started, tmp_path):
    """An API server and its controllers. With no node, pods exist and never run."""
    for name in ("kubectl", "openssl"):
        program(name)
    client, peer, port = (free_port() for _ in range(3))
    etcd, peers, key = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}", tmp_path / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (tmp_path / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    started(
        *(program("etcd"), f"--data-dir={tmp_path}/etcd", f"--listen-client-urls={etcd}"),
        *(f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        f"--initial-cluster=default={peers}",
    )
    started(
        *(program("kube-apiserver"), f"--etcd-servers={etcd}", f"--cert-dir={tmp_path}/certs", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", f"--token-auth-file={tmp_path}/tokens.csv"),
        *("--service-cluster-ip-range=10.0.0.0/24", "--disable-admission-plugins=ServiceAccount"),
    )
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "c", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "u", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    made = Cluster(tmp_path / "kubeconfig")
    eventually(lambda: made("get", "--raw=/readyz") == "ok" and made.get("namespace/default"), 90)
    started(
        *(program("kube-controller-manager"), f"--kubeconfig={made.config}", "--secure-port=0", "--leader-elect=false"),
        "--controllers=deployment,replicaset",
    )
    return made
