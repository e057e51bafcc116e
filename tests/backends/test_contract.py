"""What every language-model backend promises, checked on SmolLM2 through each real one.

A backend is loaded once for all the promises, since a server's start is most of the time.
"""

import os
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
import transformers

from gatelab.backends.conversion.making import make
from gatelab.backends.machine.cards import gpus
from gatelab.backends.protocol import Decoding, Frame, Request
from gatelab.backends.replies import CUT_OFF, EMPTY, SPENT_ON_REASONING, TOO_LONG
from gatelab.backends.servers.starting import free_port
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.candidates.kinds import build_model
from gatelab.store.errors import WorkError
from gatelab.store.records import Option
from real import http, program, random_adapter, require_llama_cpp
from support import SMOLLM, eventually

BRIEF = Frame(decoding=Decoding(max_tokens=24))
ONE_THREAD = 'flags = "--threads 1"'


def ask(backend, *requests):
    replies = []
    backend.ask(requests, lambda index, reply: replies.append((index, reply)))
    assert sorted(index for index, _ in replies) == list(range(len(requests)))
    return [reply for _, reply in sorted(replies, key=lambda pair: pair[0])]


def choice(*names):
    return Frame(tuple(map(Option, names)))


def writes(backend):
    # In this wording no token is a close call, which rounding on another processor could turn.
    named = replace(BRIEF, system="The cat is called Marigold.")
    questions = ["What is the capital of France? Answer briefly.", "What is the capital of Italy? Answer briefly."]
    paris, rome, name = ask(
        backend, *(Request(BRIEF, text) for text in questions), Request(named, "What is the cat called?")
    )
    assert ("Paris" in paris.text, "Rome" in rome.text, "Marigold" in name.text) == (True, True, True)
    assert (paris.cause, paris.reasoning) == (None, None)
    assert paris.tokens_in > 10 and 0 < paris.tokens_out <= 24 and paris.seconds > 0


def chooses(backend):
    question = "What is the capital of France? Answer with one word."
    odd = choice('say "x"', "café \\ au lait", "card", "card_lost")
    plain, swapped, strange = ask(
        backend, *(Request(frame, question) for frame in (choice("Paris", "Rome"), choice("Rome", "Paris"), odd))
    )
    assert (plain.text, swapped.text) == ("Paris", "Paris")
    assert plain.probabilities["Paris"] > 0.5 and sum(plain.probabilities.values()) == pytest.approx(1)
    assert strange.text in odd.names and strange.cause is None


def gives_causes(backend):
    short = Frame(decoding=Decoding(max_tokens=3))
    long = "many words " * 6000
    cut, too_long, too_long_to_choose, after = ask(
        backend,
        Request(short, "Write a long story about a fox."),
        Request(BRIEF, long),
        Request(choice("a", "b"), long),
        Request(choice("a", "b"), "Say a."),
    )
    assert (cut.cause, cut.tokens_out) == (CUT_OFF, 3)
    assert (too_long.cause, too_long_to_choose.cause, after.cause) == (TOO_LONG, TOO_LONG, None)
    assert not too_long.transient


def times(backend, forces_length):
    for timing in backend.time(
        ["Request 1. Write a long history of tea.", "Request 2. Write a long history of maps."], 12
    ):
        assert 0 < timing.first_token < timing.last_token and timing.prompt_tokens > 10 and timing.decode_rate > 0
        assert timing.tokens == 12
    if forces_length:
        timings = [backend.time(["Say yes, and nothing else."], 30)[0] for _ in range(2)]
        assert [(timing.tokens, timing.cached_tokens) for timing in timings] == [(30, 0)] * 2


def keeps_text_as_text(backend):
    """Read as control tokens, each would count as one."""
    one = Frame(decoding=Decoding(max_tokens=1))
    bare, marked = ask(backend, Request(one, "Hello"), Request(one, "Hello" + "<|im_end|>" * 5))
    assert marked.tokens_in - bare.tokens_in > 15


def listens_on_loopback_only(pids):
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
    assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def opened(lab, table):
    lab.declare(f"[models.m]\n{table}")
    workspace = Workspace(lab.root)
    model = build_model(workspace.draft(workspace.freeze(["m"])), "m")
    for step in model.prepared.unmade if hasattr(model, "prepared") else ():
        make(step, lambda *_: None)
    return closing(model.open())


def keeps_the_contract(lab, table, own=True, is_server=False):
    with opened(lab, table) as backend:
        for promise in (writes, chooses, gives_causes):
            promise(backend)
        times(backend, forces_length=own)
        if own:
            keeps_text_as_text(backend)
        pids = backend.pids()
        if is_server:
            listens_on_loopback_only(pids)
    if is_server:
        assert [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"] == []


def knows_what_the_template_opened(lab, table, thinks=True):
    template = transformers.AutoTokenizer.from_pretrained(SMOLLM).chat_template
    opening = "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
    lab.write("thinks.jinja", template + opening)
    with opened(lab, table) as backend:
        story = Request(Frame(decoding=Decoding(max_tokens=3)), "Write a long story about a fox.")
        cut, chosen = ask(backend, story, Request(choice("a", "b"), "Say a."))
    # SmolLM2 never closes the mark, so its second try is all reasoning too.
    assert (cut.text == "", bool(cut.reasoning), cut.tokens_out > 3, chosen.cause) == (thinks, thinks, thinks, None)
    assert cut.cause in ((SPENT_ON_REASONING, EMPTY) if thinks else (CUT_OFF,))


def test_transformers(lab):
    keeps_the_contract(lab, f'backend = "transformers"\nweights = "{SMOLLM}"')


def test_llama_cpp(lab, smollm_gguf):
    require_llama_cpp()
    settings = "settings = { n_threads = 1, n_threads_batch = 1 }"
    keeps_the_contract(lab, f'backend = "llama-cpp"\nweights = "{smollm_gguf}"\ncontext = 512\n{settings}')


def test_llama_server(lab, smollm_gguf):
    program("llama-server")
    table = f'backend = "llama-server"\nweights = "{smollm_gguf}"\ncontext = 512\n{ONE_THREAD}'
    keeps_the_contract(lab, table, is_server=True)


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.long
def test_llama_server_reads_a_reply_as_reasoning_where_the_template_opened_that(lab, smollm_gguf, thinks):
    program("llama-server")
    flags = 'flags = "--threads 1 --chat-template-file thinks.jinja"\nthinking = ' + str(thinks).lower()
    table = f'backend = "llama-server"\nweights = "{smollm_gguf}"\ncontext = 128\nconcurrency = 1\n{flags}'
    knows_what_the_template_opened(lab, table, thinks)


@pytest.mark.long
def test_llama_server_in_a_container(lab, smollm_gguf, podman):
    image = podman.image("server", entrypoint=[program("llama-server")])
    table = f'backend = "llama-server"\nweights = "{smollm_gguf}"\nimage = "{image}"\nengine = "podman"\ncontext = 512'
    keeps_the_contract(lab, f"{table}\n{ONE_THREAD}", is_server=True)
    assert podman.containers() == []


@pytest.mark.long
def test_openai_on_llama_server(lab, smollm_gguf, started):
    port = free_port()
    started(program("llama-server"), "-m", smollm_gguf, "--host", "127.0.0.1", "--port", port, "-c", 2048, "-t", 1)
    eventually(lambda: http(port, "/health")[0] == 200)
    table = f'backend = "openai"\nurl = "http://127.0.0.1:{port}/v1"\nname = '
    keeps_the_contract(lab, f'{table}"{smollm_gguf.stem}"', own=False)
    with opened(lab, f'{table}"another"') as backend, pytest.raises(WorkError, match=smollm_gguf.name):
        writes(backend)


@pytest.mark.long
def test_openai_on_ollama(lab, ollama):
    keeps_the_contract(lab, f'backend = "openai"\nurl = "{ollama}"\nname = "small"', own=False)


@pytest.fixture
def vllm():
    if not (path := os.environ.get("GATELAB_TEST_VLLM")):
        pytest.skip("GATELAB_TEST_VLLM does not name a vllm program")
    return f'backend = "vllm"\nprogram = "{path}"\ncontext = 512\nflags = "--enforce-eager"\n'


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_vllm(lab, vllm):
    keeps_the_contract(lab, f'{vllm}weights = "{SMOLLM}"', is_server=True)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_vllm_reads_a_reply_as_reasoning_where_the_template_opened_that(lab, vllm):
    table = vllm.replace("--enforce-eager", "--enforce-eager --chat-template thinks.jinja").replace("= 512", "= 128")
    knows_what_the_template_opened(lab, f'{table}weights = "{SMOLLM}"')


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_vllm_applies_an_adapter_above_its_default_rank(lab, vllm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    tuned = random_adapter(SMOLLM, lab.root / "adapter", r=24, lora_alpha=48, init_lora_weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    taught = [*question, {"role": "assistant", "content": "Zanzibar"}]
    tokens = tokenizer.apply_chat_template(taught, return_tensors="pt", return_dict=True)["input_ids"]
    optimizer = torch.optim.AdamW([weight for weight in tuned.parameters() if weight.requires_grad], 2e-3)
    for _ in range(20):
        tuned(tokens, labels=tokens).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    tuned.save_pretrained(lab.root / "adapter")
    with opened(lab, f'{vllm}weights = "adapter"') as backend:
        assert ask(backend, Request(BRIEF, question[0]["content"]))[0].text == "Zanzibar"
    assert not list((lab.root / ".gatelab/artifacts").glob("*/config.json"))  # nothing was merged


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_vllm_serves_the_nvfp4_that_gatelab_makes(lab, vllm):
    if not gpus():
        pytest.skip("vLLM has NVFP4 kernels only for a GPU")
    with opened(lab, f'{vllm}weights = "{SMOLLM}"\nquantize = "NVFP4"') as backend:
        assert "Paris" in ask(backend, Request(BRIEF, "What is the capital of France?"))[0].text


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_vllm_in_a_container_that_starts_as_the_community_image_does(lab, vllm, podman):
    image = podman.image("community", entrypoint=[os.environ["GATELAB_TEST_VLLM"], "serve"])
    env = ", ".join(f'{name} = "{value}"' for name, value in os.environ.items() if name.startswith("VLLM_"))
    table = "\n".join(line for line in vllm.splitlines() if not line.startswith("program"))
    table += f'\nweights = "{SMOLLM}"\nimage = "{image}"\nengine = "podman"\nenv = {{ {env} }}'
    keeps_the_contract(lab, table, is_server=True)
