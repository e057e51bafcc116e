import pytest
import torch
import transformers

from gatelab.backends.local.decisions.chain import DecisionBackend
from gatelab.backends.local.decisions.fitting import fit_decision
from gatelab.backends.local.decisions.footprint import Footprint
from gatelab.backends.local.decisions.layers import FrozenBase, layer_stack
from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.local.encoding import TextEncoder
from gatelab.backends.local.loading import DEVICE
from gatelab.backends.machine.weights import Weights, resolve_weights
from gatelab.backends.protocol import Frame
from gatelab.store.lab.training import Encoder, TwoStage
from gatelab.store.records import Option
from support import MINILM, ROOT

pytestmark = pytest.mark.xdist_group("decisions")
OPTIONS = [Option("animal", "A creature"), Option("food", "Something to eat"), Option("tool", "For work")]
WORDS = {
    "animal": "dog cat horse tiger whale sheep wolf rabbit",
    "food": "bread soup pasta cheese cake rice salad pizza",
    "tool": "hammer saw drill wrench chisel pliers shovel axe",
}
EXAMPLES = [
    (f"{lead} {word}", name) for name, words in WORDS.items() for word in words.split() for lead in ("a", "look at the")
]
UNSEEN = ["a lion", "a sandwich", "a screwdriver"]
TABLE = {"data": "rows", "choice": "kind", "base": MINILM}


@pytest.fixture(scope="module")
def minilm():
    return resolve_weights(ROOT, MINILM, None)


@pytest.mark.parametrize(
    "spec",
    [
        Encoder(kind="encoder", top_layers=2, epochs=8, **TABLE),
        Encoder(kind="encoder", reads_options=True, epochs=12, **TABLE),
        TwoStage(kind="two-stage", first=["food"], top_layers=1, epochs=8, **TABLE),
    ],
    ids=["top layers", "reads options", "two-stage"],
)
def test_an_encoder_learns_and_loads_again(spec, minilm, tmp_path):
    fit_decision(spec, minilm, OPTIONS, EXAMPLES, tmp_path, lambda *progress: None)
    assert all(link.correct >= 0.95 * link.rows for link in Manifest.read(tmp_path).links)
    backend = DecisionBackend(tmp_path)
    forwards, backwards = (backend.reply_to(UNSEEN, Frame(tuple(order))) for order in (OPTIONS, OPTIONS[::-1]))
    assert [reply.text for reply in forwards] == [reply.text for reply in backwards] == list(WORDS)
    assert (forwards == backwards) != spec.reads_options
    assert backend.reply_to(["a dog " * 600], Frame(tuple(OPTIONS)))[0].input_cut

    if spec.top_layers:
        saved, base = (
            layer_stack(TextEncoder(w).model) for w in (Weights(str(tmp_path / "link-1"), "", False), minilm)
        )
        same = [
            all(map(torch.equal, ours.parameters(), theirs.parameters(), strict=True))
            for ours, theirs in zip(saved, base, strict=True)
        ]
        assert same == [True] * (6 - spec.top_layers) + [False] * spec.top_layers


TINY = {"vocab_size": 30522, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "pad_token_id": 0}


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "modernbert", "deberta-v2"])
@torch.no_grad()
def test_frozen_layers_run_once_and_replay_the_same_output(kind, minilm):
    encoder = TextEncoder(minilm)
    encoder.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY)).eval()
    encoder.model.to(DEVICE)
    rows = encoder.encode(["short", "a rather longer text than that one", "of middling length"])
    expected, mask = encoder.hidden_states([rows[2], rows[0]])
    frozen, calls = FrozenBase(encoder, top_layers=2), []
    frozen.run_once(rows)
    for inner in layer_stack(encoder.model)[1].children():
        inner.register_forward_hook(lambda *arguments: calls.append(1))
    with frozen.replaying():
        frozen.batch = [2, 0]
        replayed, _ = encoder.hidden_states([rows[2], rows[0]])
    assert torch.allclose(replayed[mask.bool()], expected[mask.bool()], atol=1e-5)
    assert not calls
    encoder.hidden_states(rows)
    assert calls


def test_the_most_layers_that_fit_are_chosen():
    megabyte = 1 << 20
    footprint = Footprint(400 * megabyte, 28, 50 * megabyte, 200 * megabyte, 20 * megabyte, 10 * megabyte)
    assert footprint.most_layers(footprint.peak(None)) is None
    assert footprint.most_layers(footprint.peak(12)) == 12
    assert footprint.most_layers(footprint.peak(12) - 1) == 11
