"""The native token tree, against a set of tuples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import _C

pytestmark = pytest.mark.isa

SEQUENCES = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


@given(st.lists(SEQUENCES | st.integers(0, 9) | st.none(), max_size=40))
def test_the_nodes_are_the_prefixes_of_what_is_held(moves):
    """A tuple is added, a number releases one, and None compacts."""
    tree, held = _C.TokenTree(), []
    root = tree.new_root()
    for move in moves:
        if isinstance(move, tuple):
            held.append((move, tree.walk(root, move)[-1]))
        elif move is None:
            old = tree.compact()
            held = [(tokens, old.index(node)) for tokens, node in held]
            assert tree.slots == len(tree)
        elif held:
            tree.release([held.pop(move % len(held))[1]])
        assert len(tree) == len({s[: n + 1] for s, _ in held for n in range(len(s))})
        for tokens, node in held:
            assert tuple(tree.tokens(tree.lineage(node))) == tokens
            assert tree.positions([node]) == [len(tokens) - 1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), max_size=9))
def test_a_renamed_node_is_found_by_its_new_token_unless_a_sibling_had_it(draws):
    tree = _C.TokenTree()
    tips = tree.walk(-1, [0, 0, 0])[1:]
    parents, tokens = [tips[i] for i, _ in draws], [token for _, token in draws]
    nodes = tree.step(parents, range(-1, -1 - len(draws), -1))
    tree.rename(nodes, tokens)
    first = {(tips[0], 0): tips[1], (tips[1], 0): tips[2]}
    expected = [first.setdefault(x[:2], x[2]) for x in zip(parents, tokens, nodes, strict=True)]
    assert tree.step(parents, tokens) == expected
    tree.release(nodes)
    assert len(tree) == 1 + len(first)


NUMBERS = st.integers(-2, 6) | st.sampled_from([-(2**63), -(2**31) - 1, 2**31, 2**63 - 1])


@given(st.lists(NUMBERS, max_size=4), st.lists(NUMBERS, max_size=4), NUMBERS, NUMBERS)
def test_any_numbers_are_refused_or_stay_inside_the_tree(first, second, one, window):
    tree = _C.TokenTree()
    tree.walk(tree.new_root(), [1, 2, 3])
    tree.release(tree.walk(0, [4, 5])[-1:])
    for call in [
        lambda: _C.TilePlan(tree, first, second, 8, window).keys,
        lambda: tree.to_forward(first),
        lambda: tree.lineage(one),
        lambda: tree.mark_forwarded(first, True) or [],
        lambda: tree.step(first, second),
        lambda: tree.rename(first, second) or [],
        lambda: _C.gpu_plan(tree, first, [(8, window, 2)], 4, one, 0, None) and [],
        lambda: tree.release(first) or [],
        lambda: tree.walk(one, second)[1:],
    ]:
        try:
            nodes = call()
        except ValueError:
            continue
        assert all(0 <= node < tree.slots for node in nodes)
