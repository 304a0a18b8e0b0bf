"""The bfloat16 products that a CPU trains with."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from c2prompt_jax import aggregation
from c2prompt_jax.backbone.products import cpu_product
from c2prompt_jax.backbone.random import random_architecture, random_backbone
from tests.toys import assert_agree, simulate, toy_config


@pytest.mark.parametrize("kernel_axis", [None, 0])
def test_the_product_and_its_gradients_agree_with_numpy_under_the_client_axis(kernel_axis):
    random, shapes = (
        np.random.default_rng(0),
        ((2, 3, 5, 7), (7, 11) if kernel_axis is None else (2, 7, 11), (2, 3, 5, 11)),
    )
    arrays = [jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes]

    def of_client(inputs, kernel, cotangent):
        result, pull_back = jax.vjp(lambda *operands: cpu_product(*operands, None), inputs, kernel)
        return result, *pull_back(cotangent)

    inputs, kernel, cotangent = (np.asarray(array, float) for array in arrays)
    kernel = np.broadcast_to(kernel, (2, 7, 11))[:, None]
    expected = inputs @ kernel, cotangent @ kernel.swapaxes(2, 3), (inputs.swapaxes(2, 3) @ cotangent).sum(1)
    assert_agree(jax.vmap(of_client, (0, kernel_axis, 0))(*arrays), expected, 2**-8)


def test_a_blocks_backward_pass_multiplies_bfloat16_weights_into_float32():
    network = random_backbone(random_architecture("random:tiny", 8))
    shape, gradient = network.architecture, jax.jit(jax.grad(lambda tokens, net: (net.run_block(0, tokens) ** 2).sum()))
    tokens = np.random.default_rng(0).normal(size=(3, 5, shape.width)).astype("f")
    half = network.prepared("bfloat16", True, False, cpu_products=True)
    with_matrices = re.findall(
        r"dot_general.*(\w{3})>, tensor<\d+x\d+xbf16>\) -> .*(\w{3})>", gradient.lower(tokens, half).as_text()
    )
    assert with_matrices == [("f16", "f32")] * 12
    assert_agree(gradient(tokens, half), gradient(tokens, network), 0.05)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="These products are the CPU's.")
def test_users_code_keeps_its_forward_mode_derivatives():
    config = toy_config("powder", runtime__precision="bfloat16")
    assert simulate(config).frozen.backbone.cpu_products
    backbone = simulate(config, aggregation.fedprox(0.1)).frozen.backbone
    tokens = np.ones((3, 5, backbone.architecture.width), np.float32)
    assert np.isfinite(jax.jvp(lambda tokens: backbone.run_block(0, tokens), (tokens,), (tokens,))[1]).all()
