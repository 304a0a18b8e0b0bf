"""The fused kernels against NumPy in float64: compiled on their own platform, and interpreted on any other."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from scipy.special import softmax

import c2prompt_jax as c2
from c2prompt_jax.backbone.attention import Kernel, attend, attend_joined, gpu
from c2prompt_jax.backbone.random import random_architecture, random_backbone
from c2prompt_jax.backends.vmap import attention_choice
from tests.colours import colour_config, colours
from tests.toys import assert_agree, simulate

HEADS = 3


def runnable(platform):
    return Kernel(platform, interpret=platform != jax.default_backend())


def by_hand(queries, keys, values, cotangent):
    """The result and its three gradients."""
    q, k, v, c = (
        np.asarray(each, float).reshape(*each.shape[:2], HEADS, 16) for each in (queries, keys, values, cotangent)
    )
    weights, of_weights = softmax(np.einsum("bqhd,bshd->bhqs", q, k) / 4, axis=-1), np.einsum("bqhd,bshd->bhqs", c, v)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) / 4
    to_queries, to_keys = "bhqs,bshd->bqhd", "bhqs,bqhd->bshd"
    products = (to_queries, weights, v), (to_queries, of_scores, k), (to_keys, of_scores, q), (to_keys, weights, c)
    return [np.einsum(*each).reshape(len(q), -1, 16 * HEADS) for each in products]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    ("query_count", "key_count", "dtype", "spread"),
    [(5, 9, "float32", 1), (64, 128, "float32", 1), (133, 70, "float32", 6), (67, 131, "bfloat16", 1)],
)
def test_a_kernel_and_its_gradients(platform, query_count, key_count, dtype, spread):
    random, counts = np.random.default_rng(0), (query_count, key_count, key_count, query_count)
    *inputs, cotangent = (jnp.asarray(spread * random.normal(size=(2, count, 16 * HEADS)), dtype) for count in counts)

    @jax.jit
    def fused():
        result, pull_back = jax.vjp(lambda *arrays: attend(*arrays, HEADS, runnable(platform)), *inputs)
        return [result, *pull_back(cotangent)]

    assert_agree(fused(), by_hand(*inputs, cotangent), 1e-4 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize("platform", [None, "gpu", "tpu"])
def test_keys_that_are_not_visible_might_as_well_be_absent(platform):
    queries, keys, values, cotangent = np.random.default_rng(0).normal(size=(4, 2, 133, 16 * HEADS)).astype("f")
    visible = ~np.isin(np.arange(133), [3, *range(62, 130)])  # All of one tile, and parts of its neighbours.

    @jax.jit
    def masked(visible):
        attention = partial(attend, heads=HEADS, kernel=runnable(platform), visible=visible)
        result, pull_back = jax.vjp(attention, queries, keys, values)
        return [result, *pull_back(cotangent)]

    *of_queries, of_keys, of_values = masked(visible)
    expected = by_hand(queries, keys[:, visible], values[:, visible], cotangent)
    assert_agree([*of_queries, of_keys[:, visible], of_values[:, visible]], expected)
    assert not of_keys[:, ~visible].any() and not of_values[:, ~visible].any()


def test_joined_projections_over_several_tiles():
    *inputs, cotangent = np.random.default_rng(0).normal(size=(4, 2, 133, 16 * HEADS)).astype("f")
    result, pull_back = jax.vjp(
        lambda joined: attend_joined(joined, HEADS, runnable("gpu")), np.concatenate(inputs, -1)
    )
    assert_agree([result, *np.split(pull_back(cotangent)[0], 3, -1)], by_hand(*inputs, cotangent))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.slow
def test_prompts_and_prefixes_under_the_client_axis(platform, remat):
    backbone, random = random_backbone(random_architecture("random:tiny", 8)), np.random.default_rng(0)
    hidden, prompts, prefixes = (random.normal(size=(1, 2, 3, count, 32)).astype("f") for count in (17, 5, 6))

    def gradients(kernel):
        def loss(added, hidden):
            network = backbone.prepared("float32", False, remat, kernel)
            return network.finish(hidden, 3, {3: added[0]}, {6: added[1]})[:, :7].sum()

        return jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(loss))))((prompts, prefixes), hidden)

    assert_agree(gradients(runnable(platform)), gradients(Kernel()))


@pytest.mark.parametrize(
    ("platform", "lowered_for", "call"), [("gpu", "cuda", "triton"), ("tpu", "tpu", "tpu_custom_call")]
)
@pytest.mark.parametrize("visible", [None, np.arange(225) != 200], ids=["all keys", "some keys"])
def test_the_kernels_lower_at_vit_b16s_size(platform, lowered_for, call, visible):
    def loss(*arrays):
        return attend(*arrays, 12, Kernel(platform), visible).astype("float32").sum()

    shapes = [jax.ShapeDtypeStruct((2, 8, count, 768), "bfloat16") for count in (221, 225, 225)]
    device = AbstractDevice("NVIDIA H100", None, "gpu") if platform == "gpu" else None
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)))).trace(*shapes)
        assert call in traced.lower(lowering_platforms=(lowered_for,)).as_text()


TINY, FUSED = random_architecture("random:tiny", 8), runnable("gpu")


def choice_on(platform, capability="", count=1, setting="auto", has_users_code=False):
    devices = np.array([SimpleNamespace(platform=platform, compute_capability=capability)] * count)
    mesh = SimpleNamespace(mesh=SimpleNamespace(devices=devices, size=count))
    return attention_choice.choose_attention(setting, TINY, "float32", mesh, has_users_code)


@pytest.mark.parametrize(
    ("device", "trial", "platform", "reason"),
    [
        (("gpu", "9.0"), (1e-6, 2, 1), "gpu", "within 1.0e-06"),
        (("tpu",), (1e-6, 2, 1), "tpu", "faster"),
        (("gpu", "9.0"), (1e-6, 1, 2), None, "slower"),
        (("gpu", "9.0"), (float("nan"), 2, 1), None, "differs from it by nan"),
        (("gpu", "9.0", 2), None, None, "only one device"),
        (("gpu", "7.5"), None, None, "from Ampere on"),
        (("gpu", "gfx942"), None, None, "from Ampere on"),
        (("gpu", "9.0", 1, "auto", True), None, None, "your own method"),
        (("gpu", "9.0", 1, "fused", True), None, "gpu", "asks"),
        (("gpu", "9.0", 1, "plain"), None, None, "asks"),
    ],
)
def test_what_is_chosen_and_why(device, trial, platform, reason, monkeypatch):
    monkeypatch.setattr(attention_choice, "try_kernel", lambda *arguments: trial)
    kernel, said = choice_on(*device)
    assert kernel.platform == platform and reason in said


def test_a_kernel_that_cannot_run_here_is_not_used():
    kernel, said = choice_on("gpu", "9.0") if jax.default_backend() == "cpu" else pytest.skip("It may run here.")
    assert kernel.platform is None and "failed on this device" in said
    with pytest.raises(c2.C2PromptError, match=r"runtime\.attention is fused, but"):
        c2.run(colour_config("linear", runtime__attention="fused"), data=colours())


def test_the_trial_passes_a_sound_kernel_and_finds_a_wrong_gradient(monkeypatch):
    trial = attention_choice.try_kernel.__wrapped__
    assert trial(FUSED, TINY, "float32").difference < 1e-5

    def wrong(projected, *others, sound=gpu.attend):
        return sound(jax.tree.map(lambda leaf: 0.9 * leaf + jax.lax.stop_gradient(0.1 * leaf), projected), *others)

    monkeypatch.setattr(gpu, "attend", wrong)
    assert trial(FUSED, random_architecture("random:tiny", 9), "float32").difference > 1e-2


@pytest.mark.slow
def test_a_round_with_the_fused_kernel_agrees(monkeypatch):
    def updates():
        config = colour_config(
            "fed_dual", "overlapping", train__optimizer="sgd", train__epochs=1, runtime__client_chunk=3
        )
        engine = simulate(config, data=colours())
        return engine.frozen.backbone.attention, engine.round(engine.init())[1].uploads.updates

    _, expected = updates()
    monkeypatch.setattr("c2prompt_jax.runner.engine.choose_attention", lambda *arguments: (FUSED, ""))
    kernel, found = updates()
    assert kernel == FUSED
    assert_agree(found, expected, 1e-3)
