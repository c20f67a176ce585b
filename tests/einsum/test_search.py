"""The default path of a costly network."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback.einsum.contraction import Contraction
from pullback.einsum.notation import Network
from pullback.einsum.paths import find_path, result_labels
from pullback.einsum.search import annealed, by_elimination


def network(terms, sizes, output=()):
    return Network(tuple(map(tuple, terms)), tuple(output), tuple(sizes), tuple(map(str, range(len(sizes)))))


def flops(net, pairs):
    return sum(Contraction(net, pairs).step_flops())


def random_network(rng):
    sizes = rng.integers(2, 4, 9).tolist()
    terms = [rng.choice(9, rng.integers(0, 4)).tolist() for _ in range(rng.integers(3, 10))]
    used = sorted(set().union(*terms))
    return network(terms, sizes, used[: rng.integers(3)])


@pytest.mark.parametrize("seed", range(12))
def test_each_search_gives_the_contraction(seed):
    net = random_network(rng := np.random.default_rng(seed))
    arrays = [rng.standard_normal(net.shape(term)) for term in net.terms]
    expected = np.einsum(*itertools.chain(*zip(arrays, map(list, net.terms))), list(net.output))
    first = by_elimination(net, result_labels(net, ()), seed)
    for pairs in first, annealed(net, first, result_labels(net, first), 30, 0):
        np.testing.assert_allclose(Contraction(net, pairs)(*map(pb.asarray, arrays))[0], expected, atol=1e-10)


def test_annealing_finds_the_best_order_of_a_chain():
    net = network([(i, i + 1) for i in range(9)], [30, 35, 15, 5, 10, 20, 25, 3, 40, 12], (0, 9))
    start = find_path(net, "left-to-right")
    found = annealed(net, start, result_labels(net, start), 200, 0)
    assert flops(net, found) == flops(net, find_path(net, "dp")) < flops(net, start)


@pytest.mark.slow
def test_a_graphical_model_costs_about_its_treewidth():
    """The queen's graph on 5 by 5 squares has treewidth 18, so some step has 19 labels."""
    squares = list(itertools.product(range(5), repeat=2))
    terms = [
        (i, j)
        for (i, (a, b)), (j, (c, d)) in itertools.combinations(enumerate(squares), 2)
        if a == c or b == d or abs(a - c) == abs(b - d)
    ]
    net = network(terms, [4] * 25)
    path = find_path(net, "auto")
    assert flops(net, path) < 8 * 4**19
    assert path == find_path(net, "auto")
