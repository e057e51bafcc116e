import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import cohen_kappa_score, f1_score

from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.samples import Share
from gatelab.jobs.stats import f1
from gatelab.jobs.stats.agreement import cohen_kappa
from gatelab.jobs.stats.intervals import effective_rows, share_interval, wilson
from gatelab.jobs.stats.paired import gain_interval, holm, sign_flip_p
from gatelab.jobs.stats.repetition import repetition
from gatelab.store.content import bare_words
from gatelab.store.data.resemblance import resembling
from gatelab.store.lab.criteria import MetricName

seeded = settings(derandomize=True, deadline=None, database=None)
labels = st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc")), min_size=2, max_size=40)


@seeded
@given(st.integers(0, 500), st.integers(1, 500), st.sampled_from([0.05, 0.05 / 6]))
def test_wilson_agrees_with_scipy(hits, misses, alpha):
    expected = stats.binomtest(hits, hits + misses).proportion_ci(1 - alpha, "wilson")
    assert wilson(hits / (hits + misses), hits + misses, alpha) == pytest.approx(tuple(expected))


@seeded
@given(st.integers(0, 2000), st.integers(1, 2000))
def test_without_groups_the_test_is_mcnemars(gained, lost):
    p = sign_flip_p([1] * gained + [-1] * lost + [0] * 5, None)
    assert p == pytest.approx(stats.binomtest(gained, gained + lost).pvalue, abs=1e-12)


@seeded
@given(st.lists(st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=6), min_size=2, max_size=9))
def test_with_groups_it_agrees_with_scipys_permutation_test(grouped):
    gains = [gain for group in grouped for gain in group]
    groups = [number for number, group in enumerate(grouped) for _ in group]
    nets = [float(sum(group)) for group in grouped]
    expected = stats.permutation_test((nets,), np.sum, permutation_type="samples", n_resamples=np.inf).pvalue
    assert sign_flip_p(gains, groups) == pytest.approx(expected)


@seeded
@given(labels)
def test_kappa_and_f1_agree_with_scikit_learn(pairs):
    first, second = map(list, zip(*pairs, strict=True))
    if len({*first, *second}) > 1:
        assert cohen_kappa(first, second) == pytest.approx(cohen_kappa_score(first, second))
    expected = f1_score(first, second, labels=sorted(set(first)), average="macro", zero_division=0)
    assert f1.macro_f1(f1.f1_counts(first, second, None)) == pytest.approx(expected)


def test_an_unscored_row_lowers_f1_as_much_as_its_worst_answer_would():
    targets, answers = list("aaaabbc"), [None, "a", "a", "a", "b", "b", "c"]
    scores = [f1.macro_f1(f1.f1_counts(targets, [guess, *answers[1:]], None)) for guess in (None, "b", "c")]
    assert f1.macro_f1(f1.f1_counts(targets, f1.with_worst_answers(targets, answers, [0]), None)) == min(scores)


def test_the_f1_test_tells_a_difference_from_none():
    targets = list("abc" * 20)
    right, poor = f1.f1_counts(targets, targets, None), f1.f1_counts(targets, ["a"] * 30 + targets[30:], None)
    assert f1.permutation_p(right, right) == 1
    assert f1.permutation_p(right, poor) < 0.001


def test_holm():
    family = [0.01, 0.04, 0.03, 0.005]
    assert [holm(p, family) for p in family] == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_gain_interval_is_newcombes():
    # Gained and lost rows exclude each other, which fixes their correlation.
    gained, lost = wilson(0.2, 100), wilson(0.05, 100)
    r = -((0.2 * 0.05 / (0.8 * 0.95)) ** 0.5)
    a, b = 0.2 - gained.low, lost.high - 0.05
    assert gain_interval([1] * 20 + [-1] * 5 + [0] * 75, None).low == pytest.approx(
        0.15 - (a * a + b * b - 2 * r * a * b) ** 0.5
    )


def test_groups_without_an_error_count_as_one_row_each():
    assert effective_rows([1] * 120, [n // 15 for n in range(120)]) == 8


def grouped_outcomes(generator, groups, size, share, correlation):
    spread = 1 / correlation - 1 if correlation else 1e9
    rates = generator.beta(share * spread, (1 - share) * spread, groups)
    return (generator.random((groups, size)) < rates[:, None]).ravel()


@pytest.mark.parametrize("correlation", [0, 0.2, 0.5])
@pytest.mark.parametrize(("groups", "size"), [(8, 15), (16, 5), (40, 15)])
@pytest.mark.parametrize("share", [0.5, 0.85, 0.98])
def test_intervals_on_grouped_rows_cover(share, groups, size, correlation):
    generator, names = np.random.default_rng(1), [n // size for n in range(groups * size)]
    intervals = [
        share_interval(grouped_outcomes(generator, groups, size, share, correlation).tolist(), names)
        for _ in range(1000)
    ]
    assert np.mean([low <= share <= high for low, high in intervals]) >= 0.92


def promotion_rate(gain, groups, margin=None, runs=1000):
    """The control is right on 80%. The two share each group's difficulty, and err independently within it."""
    generator, metric, size = np.random.default_rng(2), MetricName("s", "accuracy"), 15
    names, promoted = [n // size for n in range(groups * size)], 0
    for _ in range(runs):
        error = generator.beta(0.2 * 4, 0.8 * 4, groups)[:, None]  # a correlation of 0.2
        outcomes = [(generator.random((groups, size)) >= error * f).ravel().tolist() for f in (1 - gain / 0.2, 1)]
        comparison = verdicts.compare(metric, *([Share.of(each, names)] for each in outcomes))
        comparison.p_holm = comparison.p
        promoted += verdicts.promotion_grounds(metric, comparison, margin) is not None
    return promoted / runs


@pytest.mark.parametrize("groups", [8, 40])
def test_a_candidate_equal_to_the_control_is_seldom_promoted(groups):
    assert promotion_rate(0, groups) <= 0.05


def test_ten_points_over_forty_groups_is_usually_promoted():
    assert promotion_rate(0.1, 40) >= 0.8


def grams(text):
    words = bare_words(text)
    return {words[start : start + 5] for start in range(max(len(words) - 4, 1))}


@given(*[st.lists(st.text("ab ?好", max_size=14), max_size=12)] * 2)
@settings(deadline=None)
def test_resemblance_of_any_short_texts(texts, others):
    alike = [any(5 * len(grams(t) & grams(o)) >= 4 * len(grams(t) | grams(o)) for o in others) for t in texts]
    assert resembling(texts, others) == [index for index, found in enumerate(alike) if found]


def test_resemblance_finds_exactly_what_comparing_all_pairs_finds():
    generator = random.Random(0)
    words = ["the", "my", "card", "balance", "please", "show", "send", "money", "to", "today", "now", "account"]
    others = [" ".join(generator.choices(words, k=generator.randint(1, 12))) for _ in range(150)]
    texts = [f"{text} {generator.choice(words)}".upper() for text in others] + others[:5]
    expected = [
        index
        for index, text in enumerate(texts)
        if any(5 * len(grams(text) & grams(other)) >= 4 * len(grams(text) | grams(other)) for other in others)
    ]
    assert 20 < len(expected) < len(texts)
    assert resembling(texts, others) == expected


@pytest.mark.parametrize(("text", "ratio"), [("a b c d", 0), ("a b c d e f", 0), ("x " * 14, 0.9), ("好" * 14, 0.9)])
def test_repetition(text, ratio):
    assert repetition(text) == pytest.approx(ratio)


def test_long_near_repeats_are_found_as_comparing_every_pair_would():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefgh", k=4)) for _ in range(300)]
    others = [chance.choices(words, k=chance.randint(30, 200)) for _ in range(40)]
    edited = [[w if chance.random() > n / 2000 else "zz" for w in others[n % 40][n % 9 :]] for n in range(400)]
    texts, others = ([" ".join(each) for each in lists] for lists in (edited, others))
    held = list(map(grams, others))
    expected = [n for n, own in enumerate(map(grams, texts)) if any(len(own & b) >= 0.8 * len(own | b) for b in held)]
    assert (resembling(texts, others), 50 < len(expected) < 350) == (expected, True)
