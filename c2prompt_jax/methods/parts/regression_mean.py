"""RegMean's merge of linear layers: the one matrix whose outputs are nearest to each client's, on that client's inputs.

With G = XᵀX of a client's inputs X and its matrix W [in, out], that is (ΣG)⁻¹ ΣGW. Off the diagonal, G is first
multiplied by a factor below 1, which makes the sum invertible.
"""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, einsum
from c2prompt_jax.methods.markers import Symmetric

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

READERS = ("query", "output", "expand", "contract")  # A block's different inputs. Keys and values read the queries'.


def gram(inputs: Array, mask: Array) -> Array:
    """XᵀX [in, in] of `inputs` [B, ..., in], less the images where `mask` [B] is False."""
    rows = einsum("b...,b->b...", inputs, mask * 1.0).reshape(-1, inputs.shape[-1])
    return einsum("ni,nj->ij", rows, rows)


def block_grams(backbone: "Backbone", hidden: Array, blocks: tuple[int, ...], mask: Array) -> dict[str, Symmetric]:
    """[E, in, in] for each of the `READERS`, over all tokens. `hidden` is the input of the first of `blocks`."""
    inputs = backbone.layer_inputs(hidden, blocks[0], blocks, READERS)
    return {name: Symmetric(jnp.stack([gram(inputs[block][name], mask) for block in blocks])) for name in READERS}


def block_gram_diagonals(backbone: "Backbone", hidden: Array, blocks: tuple[int, ...], mask: Array) -> dict[str, Array]:
    """Only the diagonals, [E, in]."""
    inputs = backbone.layer_inputs(hidden, blocks[0], blocks, READERS)
    squares = jax.tree.map(lambda read: einsum("bsi,b->i", jnp.square(read), mask * 1.0), inputs)
    return {name: jnp.stack([squares[block][name] for block in blocks]) for name in READERS}


def times_gram(grams: np.ndarray, matrices: np.ndarray, off_diagonal: float) -> np.ndarray:
    """GW, for G [..., in, in] and W [..., in, out]."""
    diagonal = np.diagonal(grams, axis1=-2, axis2=-1)[..., None]
    return np.asarray(off_diagonal * (grams @ matrices) + (1 - off_diagonal) * diagonal * matrices)


def over_gram(grams: np.ndarray, products: np.ndarray, off_diagonal: float) -> np.ndarray:
    """G⁻¹P, solved in float64. Where an input was always zero, the result's row is zero."""
    solved = np.zeros(products.shape, np.float32)
    for index in np.ndindex(products.shape[:-2]):
        diagonal = grams[index].diagonal()
        if diagonal.any():
            shrunk = off_diagonal * np.asarray(grams[index], float)
            np.fill_diagonal(shrunk, np.where(diagonal > 0, diagonal, 1))
            solved[index] = np.linalg.solve(shrunk, products[index])
    return solved
