"""A lab that trains a tiny encoder, for tests of seeds, sweeps and Ray."""

from support import MODE, MODES, ROWS, choice_suite, gate, recorded, unlike

LEARNED = {"exact": "how much", "action": "please book", "open": "any thoughts"}


def tiny_encoder(folder):
    """Random, with a vocabulary of its own, so that it needs no download."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(LEARNED.values()).split()]
    words += [f"{mark}{digit}" for mark in ("", "##") for digit in "0123456789abcdef"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


def declare(lab, settings, *more, criteria=("s.accuracy >= 90%",)):
    tiny_encoder(lab.root / "encoder")
    splits = ["train"] * 45 + ["dev"] * 9 + ["held_out"] * 12 + ["sealed"] * 3
    rows = [
        {"input": f"{unlike(n)}" + f" {LEARNED[MODES[n % 3]]}" * 8, "target": MODES[n % 3]} for n in range(len(splits))
    ]
    lab.table("rows.csv", [row | {"split": split, "old": "open"} for row, split in zip(rows, splits, strict=True)])
    train = f'[train.t]\nkind = "encoder"\nbase = "encoder"\ndata = "rows:train"\nchoice = "mode"\n{settings}\n'
    suites = choice_suite("rows:held_out"), choice_suite("rows:dev", "dev")
    lab.declare(ROWS, MODE, recorded("old"), train, *suites, gate(["t"], criteria, "old"), *more)


# The first arm cuts the telling words off.
SWEEP = 'epochs = 30\nlearning_rate = 0.01\nsweep = { max_length = [8, 64] }\nselect = "dev.accuracy"'
