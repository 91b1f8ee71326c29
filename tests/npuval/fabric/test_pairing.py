from collections import Counter
from itertools import combinations

from hypothesis import example, given
from hypothesis import strategies as st

from npuval.fabric.pairing import every_pair, opening_rounds, path_of

nights = st.integers(700_000, 800_000)


def cluster(count, rack_size=None):
    return {f"n{i:04}": rack_size and f"r{i // rack_size}" for i in range(count)}


def paths(rounds):
    return [path_of(*pair) for pairs in rounds for pair in pairs]


@given(st.integers(2, 60))
def test_every_pair_meets_once_in_n_minus_one_rounds(count):
    names = list(cluster(count))
    rounds = list(every_pair(names))
    assert len(rounds) == count - 1 + count % 2
    assert sorted(paths(rounds)) == list(combinations(names, 2))
    assert all(len({n for pair in pairs for n in pair}) == 2 * len(pairs) for pairs in rounds)


@given(st.integers(4, 1000), st.none() | st.integers(1, 40), nights)
@example(1000, 16, 739_000)
def test_the_opening_is_two_rounds_with_no_node_or_pair_twice(count, rack_size, night):
    rounds = opening_rounds(cluster(count, rack_size), night)
    assert len(rounds) == 2
    assert all(len({n for pair in pairs for n in pair}) == 2 * len(pairs) for pairs in rounds)
    assert max(Counter(paths(rounds)).values()) == 1
    assert len({name for path in paths(rounds) for name in path}) >= count - 1


@given(st.integers(2, 30), st.sampled_from([2, 4, 16]), nights)
def test_one_partner_is_in_the_rack_and_one_outside(rack_count, rack_size, night):
    racks = cluster(rack_count * rack_size, rack_size)
    inside, outside = opening_rounds(racks, night)
    assert len(inside) == len(outside) == len(racks) / 2
    assert all(racks[one] == racks[other] for one, other in inside)
    assert all(racks[one] != racks[other] for one, other in outside)


@given(st.integers(4, 40), nights)
def test_half_as_many_nights_as_nodes_try_every_path(count, night):
    racks = cluster(count)
    met = {p for n in range((count + 1) // 2) for p in paths(opening_rounds(racks, night + n))}
    assert len(met) == count * (count - 1) // 2


def test_partners_in_other_racks_change_from_night_to_night():
    racks = cluster(64, 8)
    first, second = (set(paths(opening_rounds(racks, night)[1:])) for night in (1, 2))
    assert len(first & second) < 8


def test_a_path_to_revisit_is_in_the_first_round():
    first, _ = opening_rounds(cluster(100), 5, [("n0003", "n0077")])
    assert [pair for pair in first if {"n0003", "n0077"} & set(pair)] == [("n0003", "n0077")]
