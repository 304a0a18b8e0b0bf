"""Weights between the one layout that methods see, float32 with stacked blocks, and the layouts that run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.errors import C2PromptError, unknown


def in_precision(weights: PyTree, dtype: str) -> PyTree:
    """With matrices in `dtype` and all else in float32. A leaf that already has its type is not copied."""

    def cast(path: Any, leaf: Array) -> Array:
        wanted = dtype if path[-1].key == "kernel" else "float32"
        return leaf if leaf.dtype == wanted else leaf.astype(wanted)

    return jax.tree.map_with_path(cast, weights)


def stack_length(stack: PyTree) -> int:
    return len(jax.tree.leaves(stack)[0])


def stack_blocks(blocks: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)


def unstack_blocks(stack: PyTree) -> tuple[PyTree, ...]:
    """Its gradient is one concatenation. Indexing would pad each block's gradient to the whole stack, and add them."""
    leaves, structure = jax.tree.flatten(stack)
    return tuple(jax.tree.unflatten(structure, block) for block in zip(*map(jnp.unstack, leaves), strict=True))


def join_stacks(stacks: Sequence[PyTree]) -> PyTree:
    return stacks[0] if len(stacks) == 1 else jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks)


def check_replacements(weights: Mapping[str, PyTree], own: Mapping[str, PyTree], depth: int) -> None:
    """`own` has the shapes of the backbone's weights, whose `depth` blocks are stacked."""
    for part, given in weights.items():
        if part not in own:
            raise unknown("part of the weights", str(part), own)
        found, needed = _shapes(given), _shapes(own[part])
        if part == "blocks":
            count = next((shape[0] for shape in found.values() if shape), depth)
            count = count if 1 <= count <= depth else depth
            needed = {path: (count, *shape[1:]) for path, shape in needed.items()}
        for path in sorted(found.keys() | needed.keys()):
            if found.get(path) != needed.get(path):
                problem = f"has shape {found.get(path)}, not {needed.get(path)}"
                problem = "is missing" if path not in found else "is spare" if path not in needed else problem
                raise C2PromptError(
                    f"weights[{part!r}]{path} {problem}. Each part needs the layout that backbone.weights() gives it, "
                    f'and "blocks" is a stack of 1 to {depth}.'
                )


def _shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): getattr(leaf, "shape", ()) for path, leaf in jax.tree.leaves_with_path(tree)}
