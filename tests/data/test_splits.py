import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gcu_zoo.data.splits import hold_out


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.floats(0.01, 0.99), st.integers(0, 99))
def test_hold_out_is_a_stratified_partition(counts, fraction, seed):
    counts = np.array([*counts, 2])
    labels = np.repeat(np.arange(len(counts)), counts)
    kept, held = hold_out(np.arange(len(labels)), labels, fraction, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert (np.abs(np.bincount(labels[held], minlength=len(counts)) - counts * fraction) <= 1).all()


def test_many_small_classes_still_give_the_fraction():
    labels = np.repeat(np.arange(50), 4)
    assert len(hold_out(np.arange(200), labels, 0.1, seed=0)[1]) == 20
