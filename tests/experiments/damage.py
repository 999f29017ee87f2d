"""JSON with one value changed, for property-based tests."""

import math

from hypothesis import strategies as st

EXTREMES = [0, -1, 2**63, 10**400, 1e308, -1e308, 5e-324, math.inf, math.nan, None, True, "", "a"]
values = st.recursive(
    st.sampled_from(EXTREMES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a"), inner, max_size=1),
    max_leaves=3,
)


def paths(tree):
    yield ()
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from ((key, *path) for path in paths(tree[key]))


def replaced(tree, path, value):
    if not path:
        return value
    copy = tree.copy()
    copy[path[0]] = replaced(tree[path[0]], path[1:], value)
    return copy


def damaged(tree):
    changes = st.tuples(st.sampled_from(list(paths(tree))), st.sampled_from(EXTREMES) | values)
    return changes.map(lambda change: replaced(tree, *change))
