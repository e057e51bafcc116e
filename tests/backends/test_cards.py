import pytest

from gatelab.backends.machine import cards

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
