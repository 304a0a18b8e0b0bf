"""Chooses between plain and fused attention. A fused kernel is tried on the device before a run trusts it."""

import time
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.attention import PLAIN, Kernel
from c2prompt_jax.backbone.random import random_backbone
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.vmap.mesh import Devices
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.seeds import random_for

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}  # Of the length of the plain form's result.
_CLIENTS, _IMAGES, _PROMPT_TOKENS, _REPEATS = 2, 16, 24, 5


class Trial(NamedTuple):
    """Of a forward and backward pass through two blocks, with padding, prompts and a prefix, under the client axis."""

    difference: float
    plain_seconds: float
    fused_seconds: float


def choose_attention(
    setting: str, shape: Architecture, precision: str, devices: Devices, has_users_code: bool
) -> tuple[Kernel, str]:
    """The kernel for `runtime.attention`, and a sentence that says why."""
    if setting == "plain":
        return PLAIN, "plain, as runtime.attention asks"
    kernel, obstacle = fused_kernel_for(shape, devices)
    if setting == "fused" and obstacle:
        raise C2PromptError(f"runtime.attention is fused, but {obstacle}. Set it to auto or plain.")
    if setting == "fused":
        return kernel, "fused, as runtime.attention asks"
    if obstacle:
        return PLAIN, f"plain, since {obstacle}"
    if has_users_code:  # It may take a forward-mode or second derivative, which the fused kernels lack.
        return PLAIN, "plain for your own method or rule; runtime.attention=fused is faster if it needs only gradients"
    try:
        difference, plain_seconds, fused_seconds = try_kernel(kernel, shape, precision)
    except Exception as error:  # Whatever a compiler or a driver raises, the plain form still works.
        return PLAIN, f"plain, since the fused kernel failed on this device: {first_line(error)}"
    if not difference <= TOLERANCES[precision]:
        return PLAIN, f"plain, since the fused kernel differs from it by {difference:.1e} on this device"
    if fused_seconds > plain_seconds:
        return PLAIN, "plain, since the fused kernel is slower on this device"
    return kernel, f"fused, which is within {difference:.1e} of the plain form on this device, and faster"


def fused_kernel_for(shape: Architecture, devices: Devices) -> tuple[Kernel, str | None]:
    """The devices' kernel, and what keeps it from running, if anything does."""
    device, head_width = devices.mesh.devices.flat[0], shape.width // shape.heads
    kernel, major = Kernel(device.platform), str(getattr(device, "compute_capability", "")).partition(".")[0]
    if device.platform != "tpu" and not (device.platform == "gpu" and major.isdecimal() and int(major) >= 8):
        return kernel, "the fused kernels need a TPU, or an NVIDIA GPU from Ampere on"
    if devices.mesh.size > 1:
        return kernel, "the fused kernels run on only one device"
    if device.platform == "gpu" and head_width not in (16, 32, 64, 128):
        return kernel, f"the fused kernel needs heads of 16, 32, 64 or 128 values, and these have {head_width}"
    return kernel, None


@cache
def try_kernel(kernel: Kernel, shape: Architecture, precision: str) -> Trial:
    network, random = random_backbone(replace(shape, depth=2, class_token=True)), random_for(0, "attention trial")
    counts = shape.tokens, _PROMPT_TOKENS, _PROMPT_TOKENS
    inputs = jax.device_put(
        [random.normal(size=(_CLIENTS, _IMAGES, count, shape.width)).astype("f") for count in counts]
    )

    def run(form: Kernel) -> tuple[PyTree, float]:
        backbone = jax.device_put(network.prepared(precision, unroll=True, remat=False, attention=form))
        result, seconds = jax.device_get(_pass(backbone, *inputs)), []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            jax.block_until_ready(_pass(backbone, *inputs))
            seconds.append(time.perf_counter() - started)
        return result, min(seconds)

    (expected, plain_seconds), (found, fused_seconds) = run(PLAIN), run(kernel)
    errors = [np.linalg.norm(mine - plain) / np.linalg.norm(plain) for mine, plain in zip(found, expected, strict=True)]
    return Trial(float(np.max(errors)), plain_seconds, fused_seconds)


@jax.jit
def _pass(backbone: Backbone, *inputs: Array) -> list[Array]:
    """The blocks' output, and its gradients for the tokens, the prompts and the prefix."""

    def blocks(tokens: Array, prompts: Array, prefix: Array) -> Array:
        padded = replace(backbone, visible=jnp.arange(tokens.shape[1]) < tokens.shape[1] - 1)
        return backbone.run_block(1, padded.run_block(0, jnp.concatenate([tokens, prompts], 1)), prefix)

    def of_client(*own: Array) -> list[Array]:
        output, pull_back = jax.vjp(blocks, *own)
        return [output, *pull_back(output)]

    return jax.vmap(of_client)(*inputs)
