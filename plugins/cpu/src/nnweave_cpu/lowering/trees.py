"""Packs a forest for the kernel that walks it."""

import numpy as np

from nnweave import ops
from nnweave.compiler import Access
from nnweave.compiler.kernels import Fold, Kernel
from nnweave.compiler.lowering import Group
from nnweave.ir import Array, ceil_div, int32
from nnweave_cpu.kernels.trees import PAIR_WORDS, WALKS, Trees, keys_of
from nnweave_cpu.lowering.context import CpuContext

BLOCK_BYTES = 16 << 10
"""The room for the keys and totals of a block of rows: half of a first-level cache."""
MAX_BLOCK = 128
MAX_BLIND_STEPS = 8
"""Trees up to this deep are walked to the bottom, which saves a mispredicted end of the loop."""


def lower_trees(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op_as(ops.TreeEnsemble)
    forest, lanes = op.forest, c.target.isa.lanes_of(x.dtype)
    (leaves, used), trees = forest.weights.shape, len(forest.roots)
    width = min(1 << (used - 1).bit_length(), ceil_div(used, lanes) * lanes)
    # One more leaf, which adds nothing, is the root of the trees that fill the last group.
    weights = np.pad(forest.weights, [(0, 1), (0, width - used)], constant_values=op.identity)
    first_targets = np.append(forest.first_targets, 0).astype(int32)
    roots = np.pad(forest.roots, (0, -trees % WALKS), constant_values=~leaves)
    nodes = _nodes(forest, roots)
    starts = np.stack([_place(np.arange(len(roots))), _blind_steps(forest, roots)], 1)
    block = BLOCK_BYTES // ((forest.columns + forest.targets) * x.dtype.itemsize * WALKS) * WALKS
    most = min(max(rows, 1), MAX_BLOCK) if isinstance(rows := x.shape[0], int) else MAX_BLOCK

    def stored(table: Array) -> Access:
        return c.constant(table.ravel()).access

    return Trees(
        rows=rows,
        source=c.view_of(x).access,
        result=c.destination(group.head.output).access,
        nodes=stored(nodes),
        starts=stored(starts.astype(nodes.dtype)),
        weights=stored(weights),
        first_targets=stored(first_targets) if first_targets.any() else None,
        trees=trees,
        columns=forest.columns,
        targets=forest.targets,
        width=width,
        fold=Fold(op.aggregate, x.dtype),
        identity=op.identity,
        block=min(max(block, WALKS), most),
        typical_depth=(leaves // trees).bit_length(),
    )


def _place(slots: Array) -> Array:
    return np.asarray(slots // 2 * PAIR_WORDS + slots % 2)


def _nodes(forest: ops.Forest, roots: Array) -> Array:
    """The roots, and then each branch's two children. A node with two parents is written twice."""
    named = np.concatenate([roots, forest.children.ravel()])
    low, high = keys_of(forest.bounds).T
    unsigned = np.dtype(f"u{low.itemsize}")
    branches = np.zeros((4, len(low) + 1), unsigned)
    branches[0, :-1], branches[1, :-1] = low, np.where(low <= high, high - low + 1, 0)
    branches[2, :-1] = forest.features + 1
    branches[3, :-1] = (len(roots) // 2 + np.arange(len(low))) * PAIR_WORDS
    words, leaves = branches.take(np.maximum(named, -1), 1), np.flatnonzero(named < 0)
    words[0, leaves], words[3, leaves] = ~named[leaves], _place(leaves)
    return np.asarray(words.reshape(4, -1, 2).transpose(1, 0, 2))


def _blind_steps(forest: ops.Forest, roots: Array) -> Array:
    """Each tree's depth, up to the most that is walked without looking."""
    depths = np.zeros(len(forest.children) + 1, np.uint8)  # the last stands for all leaves
    failed, passed = np.maximum(forest.children, -1).T.copy()
    for _ in range(MAX_BLIND_STEPS):
        depths[:-1] = 1 + np.maximum(depths.take(failed), depths.take(passed))
    return depths[np.maximum(roots, -1)]
