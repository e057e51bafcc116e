"""What makes a CPU faster gives the numbers of the plain way."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from gatelab.backends.local.decisions.optimizer import Optimizer
from gatelab.backends.local.learning import BF16_ON_CPU, precision
from gatelab.backends.local.loading import ON_GPU
from gatelab.backends.local.lora.adapting import Tokens
from gatelab.backends.local.lora.lanes import Lanes
from gatelab.backends.local.lora.lean import make_lean
from gatelab.backends.local.packing import pack, packed_for_training
from gatelab.backends.local.rotary import quick_rotary

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU takes the plain way")
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.mark.parametrize("shape", [(8,), (0, 8), (5, 8), (2, 3, 8)])
@torch.no_grad()
def test_packed_layers_give_the_same_output(shape):
    model, inputs = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4, bias=False)), torch.randn(shape)
    plain = model(inputs)
    pack([model])
    torch.testing.assert_close(model(inputs), plain)


def test_a_quantisers_layers_are_not_packed():
    layers = [nn.Linear(8, 4) for _ in range(3)]
    layers[0].forward = lambda inputs: inputs.round()
    del layers[1].weight
    layers[2].weight = nn.Parameter(torch.ones(4, 8, dtype=torch.int8), requires_grad=False)
    assert pack(layers) == []


def test_layers_learn_again_after_a_packed_pass():
    layer, inputs = nn.Linear(8, 4), torch.randn(5, 8)
    with packed_for_training([layer]):
        assert error(layer(inputs), inputs @ layer.weight.T + layer.bias) < 0.02
    layer(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], inputs.sum(0))


def test_the_optimizer_is_adamw_with_clipping():
    ours = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 3), nn.Linear(3, 3).requires_grad_(False))
    plain, start, inputs = copy.deepcopy(ours), copy.deepcopy(ours), torch.randn(6, 32, 8)
    rates = [0.01, 0.03]
    adamw = torch.optim.AdamW([{"params": part.parameters()} for part in (plain[:2], plain[2:])])
    with Optimizer(list(zip((ours[:2], ours[2:]), rates, strict=True))) as optimizer:
        for step, rows in enumerate(inputs):
            for model in (ours, plain):
                with precision():  # every other step is clipped
                    (model(rows).float().square().mean() * (100 if step % 2 else 0.1)).backward()
            optimizer.step(1 / (step + 1))
            for group, rate in zip(adamw.param_groups, rates, strict=True):
                group["lr"] = rate / (step + 1)
            nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            adamw.step()
            adamw.zero_grad()
    own, wanted, first = (nn.utils.parameters_to_vector(model.parameters()).detach() for model in (ours, plain, start))
    assert {weight.dtype for weight in ours.parameters()} == {torch.float32}
    assert error(own - first, wanted - first) < 0.02


@pytest.mark.skipif(not BF16_ON_CPU, reason="this processor has no bf16")
def test_quick_rotary_positions_are_modernberts_own():
    config = transformers.ModernBertConfig(**TINY, pad_token_id=0, initializer_range=0.2)
    model, tokens = transformers.ModernBertModel(config).eval(), torch.randint(1, 64, (3, 40))

    def gradient():
        with precision():
            loss = model(tokens).last_hidden_state[..., 0].sum()
        return torch.autograd.grad(loss, model.layers[0].attn.Wqkv.weight)[0][:64]  # the queries' and keys'

    plain = gradient()
    with quick_rotary(model):
        assert 0 < error(gradient(), plain) < 0.05
    assert torch.equal(gradient(), plain)


@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("build", [lambda: LlamaRMSNorm(32), lambda: LlamaMLP(transformers.LlamaConfig(**TINY))])
def test_lean_layers_give_the_same_output_and_gradients(build, dtype, within):
    plain = build().to(dtype).requires_grad_(False)
    for weight in plain.parameters():
        weight.normal_(0.1, 0.3)
    make_lean(lean := copy.deepcopy(plain))
    # Some models norm their heads after they have transposed them.
    inputs, gradient = ((torch.randn(2, 5, 3, 32) + 1).to(dtype).transpose(1, 2) for _ in range(2))
    own, wanted = (module(inputs.requires_grad_()) for module in (lean, plain))
    assert ("forward" in vars(lean), error(own.detach(), wanted.detach()) < within) == (True, True)
    assert error(*(torch.autograd.grad(output, inputs, gradient)[0] for output in (own, wanted))) < within


def test_a_variant_of_a_lean_layer_is_left_alone():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    configs = [transformers.LlamaConfig(**TINY, hidden_act=name) for name in ("silu", "gelu")]
    make_lean(layers := nn.ModuleList([Clamped(configs[0]), LlamaMLP(configs[1])]))
    assert not [layer for layer in layers if "forward" in vars(layer)]


@pytest.mark.parametrize(("lengths", "lanes"), [((30, 28, 27, 29), 2), ((30, 4), 1), ((30,), 1)])
def test_lanes_share_even_passes_and_add_up_their_gradients(lengths, lanes, two_threads):
    model, threads = nn.Embedding(64, 4), {}
    passes = [[Tokens(torch.randint(64, (length,)).tolist(), [])] for length in lengths]

    def backward(model, own):
        threads[threading.get_ident()] = torch.get_num_threads()
        loss = sum(model(torch.tensor(rows[0].prompt)).square().sum() for rows in own)
        loss.backward()
        return loss.item()

    plain, shared = backward(twin := copy.deepcopy(model), passes), Lanes(model)
    for _ in range(2):
        model.zero_grad()
        assert shared.share(backward, passes) == pytest.approx(plain)
        torch.testing.assert_close(model.weight.grad, twin.weight.grad)
    assert (list(threads.values()), torch.get_num_threads()) == ([2 // lanes] * lanes, 2)
