"""LoRA training, and what becomes of the adapter."""

import json
import shutil
from threading import get_ident
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers

from gatelab.backends.conversion.merge import merge_adapter
from gatelab.backends.local.loading import DEVICE, ON_GPU
from gatelab.backends.local.lora import training
from gatelab.backends.local.lora.adapting import Tokens, adapted, summed_loss
from gatelab.backends.local.lora.attention import IN_BLOCKS
from gatelab.backends.local.lora.step import CHECKPOINT, Example, Job
from gatelab.backends.local.lora.training import train_lora
from gatelab.backends.local.prompting import Prompter
from gatelab.backends.protocol import Decoding, Frame, Request
from gatelab.store.lab.training import LoraSettings
from real import hub, program
from support import MODE, MODES, ROWS, SMOLLM, choice_suite, eventually, gate, unlike

on_a_cpu = pytest.mark.skipif(ON_GPU, reason="only a CPU trains this way")
PAIRS = [Example("", (), f"Say {unlike(n)}", unlike(n)[: 3 + n]) for n in range(8)]


def trained(base, folder, progress=lambda *_: None, examples=PAIRS, **settings):
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    settings = LoraSettings(**{"rank": 4, "batch_size": 3, "learning_rate": 0.01} | settings)
    job = Job(settings, hub(str(base)), hub(str(base)), examples, [], None, folder / "checkpoints")
    report = train_lora(job, folder, progress)
    return report, safetensors.torch.load_file(folder / "adapter_model.safetensors")


def test_the_loss_is_on_the_completion_and_its_end_token_alone(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompter, rows = Prompter(tokenizer, False), []
    for request, completion in (
        (Request(Frame(system="Be brief."), "Hi"), "Hello there."),
        (Request(Frame(), "A"), "B"),
    ):
        rows.append(row := Tokens(*prompter.with_completion(request, completion)))
        chat = [*request.messages(), {"role": "assistant", "content": completion}]
        assert tokenizer.decode(row.completion) == f"{completion}<|im_end|>"
        assert tokenizer.decode(row.prompt + row.completion) + "\n" == tokenizer.apply_chat_template(
            chat, tokenize=False
        )
    model, plain = adapted(hub(str(tiny)), LoraSettings(), torch.float32), 0
    for row in rows:
        labels = torch.tensor([[-100] * len(row.prompt) + row.completion], device=DEVICE)
        loss = model(labels.new_tensor([row.prompt + row.completion]), labels=labels).loss
        plain += loss.item() * len(row.completion)
    assert summed_loss(model, rows).item() == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("kernel", ["sdpa", pytest.param(IN_BLOCKS, marks=on_a_cpu)])
def test_the_gradients_are_those_of_plain_peft(tiny, kernel):
    ours = adapted(hub(str(tiny)), LoraSettings(rank=4, alpha=12), torch.float32)
    ours.set_attn_implementation(kernel)
    for name, weight in ours.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).to(DEVICE)
    plain = peft.get_peft_model(base, ours.peft_config["default"])
    plain.load_state_dict(ours.state_dict())
    row = Tokens(list(range(100, 400)), [7, 8, 9])
    for model in (ours, plain):
        summed_loss(model, [row]).backward()
    pairs = [(a.grad, b.grad) for a, b in zip(ours.parameters(), plain.parameters(), strict=True) if a.requires_grad]
    assert pairs
    assert all(torch.allclose(own, theirs, atol=1e-4 * theirs.abs().max()) for own, theirs in pairs)


def test_attention_in_blocks_equals_sdpa_where_heads_share_keys():
    query, key, value = (torch.randn(2, heads, 300, 8) for heads in (6, 2, 2))
    layer = SimpleNamespace(is_causal=True, num_key_value_groups=3)
    kernels = [transformers.AttentionInterface()[name] for name in (IN_BLOCKS, "sdpa")]
    found = [kernel(layer, query, key, value, attention_mask=None)[0] for kernel in kernels]
    assert kernels[0](layer, key, key, value, None)[0].is_contiguous()
    assert torch.allclose(*found, atol=1e-5)


def test_attention_in_blocks_is_not_swamped_by_a_bias_on_the_keys():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 200, 64).bfloat16() for _ in range(3))
    query[..., 0], key[..., 0], layer = 90, 100, SimpleNamespace(is_causal=True)
    own, sdpa = (
        transformers.AttentionInterface()[name](layer, query, key, value, None)[0] for name in (IN_BLOCKS, "sdpa")
    )
    assert (own - sdpa).norm() < 0.02 * sdpa.norm()


def test_a_resumed_run_and_one_short_of_memory_end_as_an_unbroken_one(tiny, tmp_path):
    report, unbroken = trained(tiny, tmp_path / "whole")
    assert (report.losses[-1] < report.losses[0], report.gradient_checkpointing) == (True, False)

    def stop(done, total, note):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(tiny, tmp_path / "broken", stop)
    steps = []
    resumed = trained(tiny, tmp_path / "broken", lambda done, *_: steps.append(done))
    tight = trained(tiny, tmp_path / "tight", memory="1MB")
    assert (steps[0] > 1, resumed[0].losses, tight[0].gradient_checkpointing) == (True, report.losses, True)
    torch.testing.assert_close(resumed[1], unbroken, rtol=0, atol=0)
    assert tight[0].losses == pytest.approx(report.losses, rel=0.01)


@on_a_cpu
@pytest.mark.parametrize(("dropout", "lanes"), [(0, 2), (0.1, 1)])
def test_long_rows_take_two_lanes_where_that_is_repeatable(dropout, lanes, tiny, tmp_path, monkeypatch, two_threads):
    config = shutil.copytree(tiny, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": dropout}))
    threads, examples = set(), [pair._replace(text=f"{pair.text} {'word ' * 280}") for pair in PAIRS[:4]]
    monkeypatch.setattr(training, "summed_loss", lambda *given: threads.add(get_ident()) or summed_loss(*given))

    def run(name, **settings):
        threads.clear()
        return *trained(config.parent, tmp_path / name, examples=examples, batch_size=4, **settings), len(threads)

    first, again, tight = run("first"), run("again"), run("tight", memory="1MB")
    assert (first[2], tight[2]) == (lanes, 1)
    torch.testing.assert_close(first[1], again[1], rtol=0, atol=0)
    assert first[0].losses == pytest.approx(tight[0].losses, rel=0.002)


@on_a_cpu
@pytest.mark.parametrize(("words", "lanes"), [(1, True), (110, False)])
def test_lanes_need_room_for_all_logits_of_a_pass(words, lanes, tiny, tmp_path, monkeypatch, capsys, two_threads):
    monkeypatch.setattr(training.memory, "in_use", lambda: 0)
    examples = [Example("", (), "Say it", " ".join(["word"] * words))] * 4
    trained(tiny, tmp_path, examples=examples, batch_size=4, epochs=1, memory="400MB")
    assert ("two at a time" in capsys.readouterr().out) == lanes


def test_no_kernel_is_taken_from_the_hub(tiny):
    assert not adapted(hub(str(tiny)), LoraSettings(), torch.float32).get_base_model().use_kernels


def tiny_gemma4():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    text = sizes | experts | {"vocab_size": 49152, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    config = transformers.Gemma4Config(text_config=text, vision_config=sizes | {"position_embedding_size": 16})
    return transformers.Gemma4ForConditionalGeneration(config)


def tiny_qwen_moe():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=49152, **sizes, **experts))


@pytest.mark.parametrize("build", [tiny_gemma4, tiny_qwen_moe])
def test_multimodal_and_expert_checkpoints_train_their_text_layers_and_merge(build, tmp_path):
    from gatelab.backends.local.language import TransformersBackend

    model = build().to(torch.bfloat16)
    model.save_pretrained(base := tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(base)
    (base / "processor_config.json").write_text("{}")
    report, _ = trained(base, tmp_path / "adapter", epochs=4)
    (merged := tmp_path / "merged").mkdir()
    merge_adapter(merged, lambda *_: None, str(base), str(tmp_path / "adapter"))
    before, after = model.state_dict(), type(model).from_pretrained(merged).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert (report.losses[-1] < report.losses[0], (merged / "processor_config.json").exists()) == (True, True)
    assert changed and not [name for name in changed if "vision" in name or "router" in name or "layers" not in name]
    replies = {}
    request = Request(Frame(decoding=Decoding(max_tokens=2)), "Hello")
    TransformersBackend(hub(str(merged)), "float32").generate([request], replies.__setitem__)
    assert replies[0].tokens_in > 0


@pytest.mark.long
def test_a_killed_job_resumes_and_a_long_row_is_reported_not_cut(lab, tiny):
    rows = [{"prompt": example.text, "completion": example.completion} for example in PAIRS]
    lab.table("rows.csv", [*rows, {"prompt": "word " * 300, "completion": "Long."}])
    lab.declare(
        ROWS, f'[train.t]\nkind = "lora"\nbase = "{tiny}"\ndata = "rows"\nmax_length = 200\nbatch_size = 1\nepochs = 8'
    )
    lab("train", "t", "--detach")
    eventually(lambda: list(lab.root.glob(f".gatelab/artifacts/*/{CHECKPOINT}")), 120)
    assert lab.kill("steps.work")
    report = lab("train", "t", "--json").json
    assert "Resuming after step" in lab("logs").out
    assert (report["rows"], report["left_out"]["over 200 tokens"], len(report["lora"]["losses"])) == (8, 1, 64)
    assert report["lora"]["too_long"] == ["rows.csv, line 10 (id 9)"]
    assert not list(lab.root.glob(".gatelab/artifacts/checkpoint-*"))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_lora_learns_a_ledger_and_is_gated_and_promoted_as_a_decision(lab):
    words = {"exact": "How much is", "action": "Please book", "open": "Any thoughts on"}
    rows = [{"input": f"{words[MODES[n % 3]]} {unlike(n)}", "target": MODES[n % 3]} for n in range(60)]
    lab.table(
        "rows.csv", [row | {"a": row["target"], "split": "train" if n < 48 else "test"} for n, row in enumerate(rows)]
    )
    ledger = "".join(f'[candidates.{name}]\nkind = "recorded"\ncolumn = "a"\n' for name in "ab")
    ledger += '[labels.ledger]\ndata = "rows:train"\nchoice = "mode"\nsources = ["a", "b"]\n'
    base = f'[models.base]\nbackend = "transformers"\nweights = "{SMOLLM}"\n'
    train = '[train.t]\nkind = "lora"\nbase = "base"\ndata = "ledger"\nchoice = "mode"\n'
    train += "learning_rate = 1e-3\nbatch_size = 4\n"
    lab.declare(ROWS, MODE, ledger, base, train, choice_suite("rows:test"), gate(["t"], ["s.accuracy >= 90%"], "base"))
    card = lab.card()["candidates"]["t"]
    assert (card["verdict"], card["failed_fit"], card["kind"]) == ("pass", False, "lora")
    lab("promote", "t")
    lab.edit("1e-3", "2e-3")
    assert lab("ask", "g", "Please book a table").out == "action\n"


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_pubmedqa_is_trained_merged_converted_served_and_gated_in_one_run(lab, public_data):
    program("llama-server")
    papers = json.loads((public_data / "pubmedqa/ori_pqal.json").read_text()).values()
    shortest = sorted(papers, key=lambda paper: len(paper["CONTEXTS"][-1]))[100:212]
    lab.table(
        "rows.csv",
        [
            {"input": paper["CONTEXTS"][-1], "question": paper["QUESTION"], "target": paper["final_decision"]}
            | {"split": "train" if n >= 12 else "held_out"}
            for n, paper in enumerate(shortest)
        ],
    )
    tables = f"""
        [families.pairs]
        kind = "template"
        data = "rows"
        prompt = "Findings: {{input}}\\n\\n{{question}}"
        [models.base]
        backend = "llama-server"
        weights = "{SMOLLM}"
        quantize = "Q8_0"
        max_tokens = 16
        [train.tuned]
        kind = "lora"
        base = "base"
        data = "pairs:train"
        epochs = 1
        [suites.s]
        kind = "keyed"
        data = "pairs:held_out"
        """
    lab.declare(ROWS, tables, gate(["tuned"], ["s.match >= 25%"], "base"))
    found = lab("run", "--json").json
    jobs = [f"{job['kind']} {job['name']}" for job in lab.jobs() if "tuned" in job["name"]]
    steps = [f"convert tuned to {form}" for form in ("one checkpoint", "GGUF", "Q8_0")]
    assert (found["train"]["tuned"]["rows"], jobs) == (100, ["train tuned", *steps, "ask tuned"])
    cards = found["gates"]["g"]["candidates"]
    # The base rambles until it is cut off. The LoRA has learned to give a verdict and stop.
    assert (cards["tuned"]["verdict"], cards["tuned"]["unscored"], bool(cards["base"]["unscored"])) == (
        "pass",
        {},
        True,
    )
    assert "llama-server" in found["gates"]["g"]["provenance"]["weights"]["tuned"]
    assert lab("check", "--json").json["stale"] == []
