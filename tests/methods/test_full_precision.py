"""An accelerator rounds the operands of a float32 product unless its program forbids that, and a CPU never does.

So these tests read the programs. `C2PROMPT_TEST_EVERY_METHOD=1` reads those of every built-in method.
"""

import os
import re

import jax
import jax.numpy as jnp
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backbone.attention import attend
from tests.colours import colour_config, colours

METHODS = c2.methods.NAMES if os.environ.get("C2PROMPT_TEST_EVERY_METHOD") else ("target", "fedspace")
FLOAT32_PRODUCT = re.compile(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<\w*f32>, tensor<\w*f32>\)")


def rounded_products(program):
    return [product for product in FLOAT32_PRODUCT.findall(program) if "HIGHEST" not in product]


def test_a_plain_product_is_found():
    matrix = jnp.ones((3, 3))
    assert len(rounded_products(jax.jit(jnp.matmul).lower(matrix, matrix).as_text())) == 1


def test_plain_attention_rounds_no_product():
    gradient = jax.jit(jax.grad(lambda tokens: attend(tokens, tokens, tokens, heads=2).sum()))
    assert not rounded_products(gradient.lower(jnp.ones((2, 5, 8))).as_text())


@pytest.fixture
def compiled_programs(tmp_path):
    """The folder that gets the text of each program that is compiled."""
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_dump_ir_to", "")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_in_float32_rounds_no_product(method, compiled_programs):
    c2.run(colour_config(method, train__epochs=1), data=colours())
    programs = {file.name: file.read_text("utf-8") for file in compiled_programs.glob("*.mlir")}
    assert any(FLOAT32_PRODUCT.search(program) for program in programs.values())
    assert not {name: found for name, program in programs.items() if (found := rounded_products(program))}
