import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hotloop.data.batches import IGNORE, training_batch, validation_batches, windows_per_epoch
from hotloop.data.corpus import Corpus
from hotloop.errors import UserError


def counting(length):
    """Tokens 1..length in two shards, so that a token tells its place and 0 is padding."""
    return Corpus(np.array_split(np.arange(1, length + 1), 2))


def windows(batches, context, rows):
    """The targets of each row, after checking what holds for every batch of a counting corpus."""
    found = []
    for batch in batches:
        assert (batch.array.shape, batch.array.dtype) == ((3, rows * context), np.int32)
        tokens, positions, targets = batch.array.reshape(3, rows, context)
        real = targets != IGNORE
        assert batch.count == real.sum()
        assert (positions == np.arange(context)).all()
        assert (real == (positions < real.sum(1, keepdims=True))).all()
        assert (tokens == np.where(real, targets - 1, 0)).all()
        found += [row[row != IGNORE].tolist() for row in targets]
    return found


def run(corpus, context, rows, total, seed=0):
    steps = range(total // rows + 1)
    return windows((training_batch(corpus, context, rows, seed, step, total) for step in steps), context, rows)


@given(length=st.integers(2, 300), context=st.integers(1, 40), rows=st.integers(1, 9), seed=st.integers())
@example(length=2, context=64, rows=4, seed=0)
@example(length=50, context=64, rows=4, seed=0)
@example(length=64, context=64, rows=4, seed=0)
@example(length=65, context=64, rows=4, seed=0)
@example(length=66, context=64, rows=4, seed=0)
def test_in_each_of_three_epochs_every_token_but_the_first_is_a_target_once(length, context, rows, seed):
    corpus = counting(length)
    count = windows_per_epoch(corpus, context)
    found = run(corpus, context, rows, 3 * count, seed)
    for epoch in range(3):
        part = found[epoch * count : (epoch + 1) * count]
        assert all(part)
        assert [target for window in sorted(part) for target in window] == list(range(2, length + 1))
    assert not any(found[3 * count :])


def test_the_windows_depend_on_the_seed_and_not_on_the_rows():
    corpus = counting(500)
    assert run(corpus, 8, 3, 100)[:100] == run(corpus, 8, 7, 100)[:100] != run(corpus, 8, 7, 100, seed=1)[:100]


def test_order_and_boundaries_change_between_epochs():
    corpus = counting(64 * 200 + 1)  # fills its windows exactly, which leaves no slack by itself
    count = windows_per_epoch(corpus, 64)
    starts = np.array([window[0] for window in run(corpus, 64, count, 6 * count) if window]).reshape(6, count)
    assert len(set(starts.max(1) % 64)) > 3
    correlations = np.corrcoef([np.arange(count), *starts]) - np.eye(7)
    assert np.abs(correlations).max() < 0.3


def test_ten_billion_tokens_need_no_table_and_steps_come_in_any_order():
    corpus = Corpus([np.broadcast_to(np.uint16(shard), 10**8) for shard in range(100)])
    late, _, again = (training_batch(corpus, 16, 32, 0, step) for step in [10**9, 0, 10**9])
    assert late.count == 16 * 32
    assert len(np.unique(late.array[0])) > 20
    assert (late.array == again.array).all()


@given(length=st.integers(2, 200), context=st.integers(1, 40), rows=st.integers(1, 9))
def test_validation_windows_are_consecutive_whatever_the_rows(length, context, rows):
    targets = list(range(2, length + 1))
    expected = [targets[start : start + context] for start in range(0, len(targets), context)]
    found = windows(validation_batches(counting(length), context, rows), context, rows)
    assert found == expected + [[]] * (-len(expected) % rows)


@pytest.mark.parametrize("length", [0, 1])
def test_too_little_data_says_how_much_is_needed(length):
    with pytest.raises(UserError, match="at least 2 tokens"):
        training_batch(counting(length), 8, 2, 0, 0)
    with pytest.raises(UserError, match="at least 2 tokens"):
        validation_batches(counting(length), 8, 2)
