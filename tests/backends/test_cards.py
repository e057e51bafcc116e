import pytest

from gatelab.backends.machine import cards
from gatelab.store.errors import LabError

GPUS = [cards.Card("GPU-aaaa-1", "new", bf16=True), cards.Card("GPU-bbbb-2", "old", bf16=False)]


@pytest.mark.parametrize(
    ("setting", "names"),
    [(None, ["new", "old"]), ("1,0", ["old", "new"]), ("GPU-bbbb", ["old"]), ("", []), ("-1", []), ("0,7,1", ["new"])],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, names):
    assert [card.name for card in cards.visible(GPUS, setting)] == names


def test_bf16_is_used_only_if_every_card_has_it(monkeypatch):
    monkeypatch.setattr(cards, "usable_cards", lambda: GPUS)
    assert cards.best_dtype() == "float32"
    monkeypatch.setattr(cards, "usable_cards", lambda: GPUS[:1])
    assert cards.best_dtype() == "bfloat16"


def test_a_model_gets_neighbours_among_the_cards_that_the_user_allows(monkeypatch):
    monkeypatch.setattr(cards, "gpus", lambda: [cards.Card(f"GPU-{n}000", "g", True, n) for n in range(4)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,3")
    assert cards.card_sets(2, False, "m") == ["GPU-0000,GPU-2000", "GPU-2000,GPU-3000"]
    with pytest.raises(LabError, match="m asks for 4 GPUs, and 3 can be used"):
        cards.card_sets(4, False, "m")
