"""Other weights, LoRA, adapters and layer inputs, against NumPy in float64 and against PEFT."""

from dataclasses import replace
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf, softmax

from c2prompt_jax.backbone.architecture import PROJECTIONS, Architecture
from c2prompt_jax.backbone.attention_maps import AttentionRecorder
from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.backbone.random import random_backbone
from c2prompt_jax.base.arrays import take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import BackboneSettings
from tests.backbone.test_backbone import SIZE, SMALL, as_input, pixels_of, random_model
from tests.toys import assert_agree, assert_identical

BATCH, HEADS, RANK, CLIENTS, DEPTH, TOKENS, WIDTH, MLP = 2, 3, 5, 11, 7, 10, 12, 20
HOST = random_backbone(Architecture(WIDTH, DEPTH, HEADS, MLP, 3, 9, 1e-6, (0.5,) * 3, (0.5,) * 3))
KEY, PIXELS = jax.random.key(0), pixels_of(9)

every_layout = pytest.mark.parametrize(
    ("dtype", "unroll", "remat", "tolerance"),
    [
        ("float32", False, False, 1e-4),
        ("float32", False, True, 1e-4),
        ("float32", True, False, 1e-4),
        ("float32", True, True, 1e-4),
        ("bfloat16", False, True, 0.06),
        ("bfloat16", True, False, 0.06),
    ],
)


def noisy(tree, seed, deviation=0.1):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: (np.asarray(leaf) + random.normal(0, deviation, leaf.shape)).astype("f"), tree)


HIDDEN, PROMPT, PREFIX = noisy([np.zeros((BATCH, length, WIDTH)) for length in (TOKENS, 8, 6)], 0, 1)
TRAINED = {
    "weights": noisy(HOST.weights() | HOST.weights(4), 1, 0.05),
    "lora": noisy(HOST.initial_lora(KEY, (2, 6), PROJECTIONS, RANK), 2),
    "more_lora": noisy(HOST.initial_lora(KEY, (2,), ("key",), 1), 3),
    "adapters": noisy(HOST.initial_adapters(KEY, (2, 6), RANK), 4),
    "more_adapters": {6: noisy({"down": np.zeros((WIDTH, 1)), "up": np.zeros((1, WIDTH))}, 5, 0.3)},
}


def adapted(backbone, trained):
    backbone = backbone.with_lora(trained["lora"], 0.7).with_adapters(trained["adapters"], 0.4)
    backbone = backbone.with_weights(trained["weights"])
    return backbone.with_lora(trained["more_lora"]).with_adapters(trained["more_adapters"])


def numpy_pass(trained, prompts=(), prefixes=()):
    """The feature of PIXELS under `adapted`, each projection's input, and each block's attention. LoRA is merged."""
    trained, inputs, attention = jax.tree.map(lambda leaf: leaf.astype(float), trained), {}, {}
    weights = trained["weights"]

    def norm(x, layer):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * layer["scale"] + layer[
            "bias"
        ]

    def dense(index, block, name, x):
        inputs.setdefault(index, {})[name], kernel = x, block[name]["kernel"]
        for lora, scale in ((trained["lora"], 0.7), (trained["more_lora"], 1)):
            if pair := lora.get(index, {}).get(name):
                kernel = kernel + scale * pair["down"] @ pair["up"]
        return x @ kernel + block[name]["bias"]

    embedding, image = weights["embedding"], PIXELS.astype(float) * 2 - 1
    patches = np.stack([image[:, y : y + 3, x : x + 3].reshape(BATCH, -1) for y in (0, 3, 6) for x in (0, 3, 6)], 1)
    x = patches @ embedding["patches"]["kernel"] + embedding["patches"]["bias"]
    x = np.hstack([np.tile(embedding["class_token"], (BATCH, 1, 1)), x]) + embedding["positions"]
    for index in range(DEPTH):
        block = take(HOST.blocks, index) if index < 4 else take(weights["blocks"], index - 4)
        project = partial(dense, index, block)
        x = np.hstack([x, PROMPT]) if index in prompts else x
        q, k, v = (project(name, norm(x, block["attention_norm"])) for name in ("query", "key", "value"))
        if index in prefixes:
            k, v = np.hstack([PREFIX[:, :3], k]), np.hstack([PREFIX[:, 3:], v])
        q, k, v = (np.stack(np.split(array, HEADS, -1)) for array in (q, k, v))
        attention[index] = softmax(q @ k.mT / 2, axis=-1)
        middle = x + project("output", np.concatenate(attention[index] @ v, -1))
        wide = project("expand", norm(middle, block["mlp_norm"]))
        x = middle + project("contract", wide * (1 + erf(wide / 2**0.5)) / 2)
        for adapters, scale in ((trained["adapters"], 0.4), (trained["more_adapters"], 1)):
            if adapter := adapters.get(index):
                narrow = np.maximum(middle @ adapter["down"] + adapter.get("down_bias", 0), 0)
                x = x + scale * (narrow @ adapter["up"] + adapter.get("up_bias", 0))
    return norm(x[:, 0], weights["final_norm"]), inputs, attention


def prompted_feature(trained, backbone):
    backbone = adapted(backbone, trained)
    return backbone.finish(backbone.encode(PIXELS, 3), 3, {3: PROMPT}, {6: PREFIX})


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def shapes_in(function, *arguments):
    program = jax.make_jaxpr(function)(*arguments)
    return {variable.aval.shape for equation in equations(program.jaxpr) for variable in equation.outvars}


def for_each_client(tree):
    return jax.tree.map(lambda leaf: np.stack([leaf] * CLIENTS), tree)


@every_layout
@pytest.mark.slow
def test_features_and_gradients_agree_with_numpy(dtype, unroll, remat, tolerance):
    def loss(trained, backbone):
        feature = prompted_feature(trained, backbone)
        return (feature * HIDDEN[:, 0]).sum(), feature

    gradient, feature = jax.jit(jax.grad(loss, has_aux=True))(TRAINED, HOST.prepared(dtype, unroll, remat))
    assert_agree(feature, numpy_pass(TRAINED, [3], [6])[0], tolerance)
    assert {leaf.dtype for leaf in jax.tree.leaves(gradient)} == {np.dtype("float32")}

    def slope(direction):
        ahead, behind = (
            numpy_pass(jax.tree.map(lambda x, d, step=step: x + step * d, TRAINED, direction), [3], [6])[0]
            for step in (1e-6, -1e-6)
        )
        return ((ahead - behind) * HIDDEN[:, 0]).sum() / 2e-6

    # A central difference along the signs of each leaf's gradient, which must give that gradient's L1 norm.
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda leaf: np.asarray(leaf, float), gradient))
    for (path, _), leaf in zip(jax.tree.leaves_with_path(gradient), leaves, strict=True):
        if jax.tree_util.keystr(path).endswith("['key']['bias']"):
            continue  # Without a prefix it has no effect, so its gradient is mostly rounding.
        direction = structure.unflatten([np.sign(other) * (other is leaf) for other in leaves])
        assert np.abs(leaf).sum() == pytest.approx(slope(direction), rel=3 * tolerance), path
        assert leaf.any(), path


@every_layout
def test_layer_inputs_agree_with_numpy(dtype, unroll, remat, tolerance):
    @jax.jit
    def read(backbone, trained):
        backbone = adapted(backbone, trained)
        return backbone.layer_inputs(backbone.encode(PIXELS, 1), 1, (6, 2), PROJECTIONS)

    found, expected = read(HOST.prepared(dtype, unroll, remat), TRAINED), numpy_pass(TRAINED)[1]
    assert_agree(found, {block: expected[block] for block in (2, 6)}, tolerance)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype("float32")}


@pytest.mark.parametrize(("dtype", "unroll", "tolerance"), [("float32", True, 1e-4), ("bfloat16", False, 0.06)])
def test_each_client_runs_with_its_own(dtype, unroll, tolerance):
    clients = noisy(for_each_client(TRAINED), 6, 0.03)
    found = jax.jit(jax.vmap(prompted_feature, (0, None)))(clients, HOST.prepared(dtype, unroll, False))
    assert_agree(found, np.stack([numpy_pass(take(clients, k), [3], [6])[0] for k in range(CLIENTS)]), tolerance)


@pytest.mark.parametrize("layout", [("float32", False, False), ("bfloat16", True, True)])
def test_lora_and_adapters_form_no_matrix_for_each_client(layout):
    def loss(trained, backbone):
        return backbone.with_lora(trained[0]).with_adapters(trained[1]).finish(HIDDEN, 0).sum()

    clients = for_each_client((TRAINED["lora"], TRAINED["adapters"]))
    shapes = shapes_in(jax.vmap(jax.grad(loss), (0, None)), clients, HOST.prepared(*layout))
    assert (CLIENTS, BATCH, TOKENS, RANK) in shapes
    assert [shape for shape in shapes if CLIENTS in shape and shape.count(WIDTH) + shape.count(MLP) > 1] == []


def test_tuning_the_last_blocks_copies_no_earlier_one_for_each_client():
    def loss(weights, backbone):
        return backbone.with_weights(weights).finish(HIDDEN, 0).sum()

    shapes = shapes_in(jax.vmap(jax.grad(loss), (0, None)), for_each_client(HOST.weights(4)), HOST)
    largest = max(np.prod(shape) for shape in shapes if CLIENTS in shape and shape[-2:] == (WIDTH, MLP))
    assert largest == CLIENTS * (DEPTH - 4) * WIDTH * MLP


def test_blocks_without_additions_are_scanned():
    backbone = HOST.with_lora({2: TRAINED["lora"][2]})
    program = jax.make_jaxpr(lambda net: net.advance(HIDDEN, 0, DEPTH))(backbone)
    assert [step.params["length"] for step in equations(program.jaxpr) if step.primitive.name == "scan"] == [2, 4]


@every_layout
def test_weights_have_one_layout(dtype, unroll, remat, tolerance):
    backbone = HOST.prepared(dtype, unroll, remat)
    whole = {"embedding": HOST.embedding, "blocks": HOST.blocks, "final_norm": HOST.final_norm}
    later = {"blocks": take(HOST.blocks, slice(4, None)), "final_norm": HOST.final_norm}
    found = [backbone.weights(), backbone.weights(first_block=4)]
    assert_agree(found, [whole, later], 0 if dtype == "float32" else 2**-8)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype("float32")}
    rebuilt = backbone.with_weights(HOST.weights())
    assert_identical(rebuilt, backbone)
    assert [leaf.dtype for leaf in jax.tree.leaves(rebuilt)] == [leaf.dtype for leaf in jax.tree.leaves(backbone)]


@pytest.mark.parametrize("first_block", [0, 4])
def test_the_hosts_weights_are_not_copied(first_block):
    for part, tree in HOST.weights(first_block).items():
        assert jax.tree.all(jax.tree.map(np.shares_memory, tree, getattr(HOST, part)))


@pytest.mark.parametrize("unroll", [False, True])
def test_later_replacements_win_and_survive_preparing(unroll):
    backbone, expected = HOST.prepared("float32", unroll, False), jax.tree.map(np.copy, HOST.blocks)
    for first in (5, 2, 4):
        blocks = noisy(HOST.weights(first)["blocks"], first)
        backbone = backbone.with_weights({"blocks": blocks})
        expected = jax.tree.map(lambda old, new, first=first: np.concatenate([old[:first], new]), expected, blocks)
    assert_identical(backbone.weights(3)["blocks"], take(expected, slice(3, None)))
    backbone, plain = (net.with_lora(TRAINED["more_lora"]) for net in (backbone, replace(HOST, blocks=expected)))
    for net in (backbone, backbone.prepared("float32", not unroll, False)):
        assert_agree(net.finish(HIDDEN, 0), plain.finish(HIDDEN, 0))


def test_pooling_is_among_the_weights(tmp_path):
    torch = pytest.importorskip("torch")
    model = random_model("SiglipVisionModel", SMALL, tmp_path / "first")
    for name, parameter in model.named_parameters():
        parameter.data *= 0.5 if "head." in name else 1
    model.save_pretrained(tmp_path / "second")
    first, second = (load_weights(BackboneSettings(str(tmp_path / n), SIZE)).backbone for n in ("first", "second"))
    assert set(second.weights(1)) == {"blocks", "final_norm", "pooling"}
    backbone, pixels = first.with_weights({"pooling": second.weights()["pooling"]}), pixels_of(SIZE)
    with torch.no_grad():
        expected = model.eval()(as_input(backbone, pixels)).pooler_output.numpy()
    assert_agree(backbone.finish(backbone.embed(pixels), 0), expected)


def test_attention_maps_follow_an_adapted_backbone():
    recorder = AttentionRecorder(HOST)
    backbone = adapted(recorder, TRAINED)
    found = backbone.finish(backbone.encode(PIXELS, 2), 2, {2: PROMPT}, {6: PREFIX})
    feature, _, attention = numpy_pass(TRAINED, [2], [6])
    maps = [attention[2].mean(0)[:, TOKENS:, 1:TOKENS].mean(1), attention[6].mean(0)[:, 1:TOKENS, :3].sum(2)]
    assert_agree([found, recorder.maps], [feature, maps])


def test_initial_additions_change_nothing_and_are_drawn_apart():
    lora, adapters = HOST.initial_lora(KEY, (2, 6), PROJECTIONS, 50), HOST.initial_adapters(KEY, (2, 6), 50)
    assert_agree(HOST.with_lora(lora).with_adapters(adapters).finish(HIDDEN, 0), HOST.finish(HIDDEN, 0), 1e-5)
    downs = [pair["down"] for pair in (*lora[2].values(), *lora[6].values(), *adapters.values())]
    assert len({float(down[0, 0]) for down in downs}) == len(downs)
    for down in downs:
        assert np.array([down.min(), down.max()]) * len(down) ** 0.5 == pytest.approx([-1, 1], abs=0.03)
    assert_identical(HOST.initial_lora(KEY, np.array([6]), ["value"], 50), {6: {"value": lora[6]["value"]}})


PAIR = TRAINED["lora"][2]["query"]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("initial_lora", (KEY, [7], ["query"], 1), "no block 7. Choose from 0 to 6"),
        ("initial_lora", (KEY, [0], ["q"], 1), "projection 'q'.*contract, expand, key, output, query, value"),
        ("initial_lora", (KEY, [0], ["query"], 0), "rank is 0"),
        ("initial_adapters", (KEY, [-1], 1), "no block -1"),
        ("with_lora", ({"2": {"query": PAIR}},), "no block '2'"),
        ("with_lora", ({2: {"values": PAIR}},), "Did you mean value"),
        ("with_lora", ({2: {"expand": PAIR}},), r"'expand' in block 2 .* \"up\" \[r, 20\]"),
        ("with_lora", ({2: {"query": TRAINED["adapters"][2]}},), "has the shapes.*down_bias"),
        ("with_adapters", ({7: PAIR},), "no block 7"),
        ("with_adapters", ({2: {"down": PAIR["down"]}},), "adapter in block 2"),
        ("with_adapters", ({2: PAIR | {"up_bias": np.zeros(RANK)}},), r"\"up_bias\" \[12\]"),
        ("with_weights", ({"pooling": {}},), "'pooling'.*blocks, embedding, final_norm"),
        ("with_weights", ({"final_norm": {"scale": np.ones(WIDTH)}},), r"\['final_norm'\]\['bias'\] is missing"),
        ("with_weights", ({"blocks": HOST.block(0)},), r"has shape \(12,\), not \(7, 12\)"),
        ("with_weights", ({"blocks": take(HOST.blocks, np.zeros(8, int))},), r"shape \(8, 12\).*stack of 1 to 7"),
        ("weights", (7,), "no block 7"),
        ("layer_inputs", (HIDDEN, 3, [2], ["key"]), "skips block 2. Choose from 3 to 6"),
        ("layer_inputs", (HIDDEN, 3, [3], ["mlp"]), "projection 'mlp'"),
    ],
)
def test_mistakes_are_named(method, arguments, message):
    with pytest.raises(C2PromptError, match=message):
        getattr(HOST, method)(*arguments)


@pytest.mark.parametrize(
    ("kind", "projections"),
    [("ViTModel", ("query", "value")), ("ViTModel", PROJECTIONS), ("Dinov2Model", PROJECTIONS)],
)
def test_lora_agrees_with_peft(tmp_path, kind, projections):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    model = random_model(kind, SMALL | {"num_hidden_layers": 4}, tmp_path)
    backbone, pixels = load_weights(BackboneSettings(str(tmp_path), SIZE)).backbone, pixels_of(SIZE)
    factors = noisy(backbone.initial_lora(KEY, (0, 3), projections, RANK), 7)

    # transformers renames these layers between releases, but keeps their order.
    linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    names = {block: {name: linear[6 * block + PROJECTIONS.index(name)] for name in projections} for block in factors}
    config = peft.LoraConfig(r=RANK, lora_alpha=8, target_modules=jax.tree.leaves(names))
    model = peft.inject_adapter_in_model(config, model).eval()
    theirs = jax.tree.map(
        lambda name: {
            "down": model.get_parameter(f"{name}.lora_A.default.weight"),
            "up": model.get_parameter(f"{name}.lora_B.default.weight"),
        },
        names,
    )
    jax.tree.map(lambda parameter, factor: parameter.data.copy_(torch.tensor(factor.T)), theirs, factors)
    expected = model(as_input(backbone, pixels)).last_hidden_state[:, 0]
    expected.sin().sum().backward()

    def loss(factors, backbone):
        feature = backbone.with_lora(factors, 8 / RANK).finish(backbone.embed(pixels), 0)
        return jnp.sin(feature).sum(), feature

    gradient, feature = jax.jit(jax.grad(loss, has_aux=True))(factors, backbone)
    assert_agree(feature, expected.detach().numpy())
    assert_agree(gradient, jax.tree.map(lambda parameter: parameter.grad.numpy().T, theirs))


def test_an_adapters_mask_multiplies_its_units():
    adapter, factors = noisy({"down": np.zeros((WIDTH, 3)), "up": np.zeros((3, WIDTH))}, 0, 1), np.float32([0, 2, 1])
    masked = HOST.with_adapters({6: adapter}, masks={6: np.broadcast_to(factors, (BATCH, TOKENS, 3))})
    scaled = HOST.with_adapters({6: adapter | {"up": factors[:, None] * adapter["up"]}})
    assert_agree(masked.finish(HIDDEN, 6), scaled.finish(HIDDEN, 6))
