import json
import os
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import c2prompt_jax as c2
from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.backbone.positions import resize_positions
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.reuse import reusing
from c2prompt_jax.base.settings import BackboneSettings
from tests.colours import colour_config, colours, scores
from tests.toys import assert_agree, assert_identical, launch, play

pytestmark = pytest.mark.slow

WIDTH, MLP, PATCH, SIZE = 12, 48, 4, 20


@jax.jit
def stages(backbone, pixels):
    embedded = backbone.embed(pixels)
    return [embedded, backbone.advance(embedded, 0, 1), backbone.finish(embedded, 0)]


def pixels_of(size):
    return np.random.default_rng(0).random((2, size, size, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [
        ("google/vit-base-patch16-224", 224, 0.5, 0.5),
        ("google/vit-base-patch16-224", 96, 0.5, 0.5),
        ("facebook/dinov2-small", 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("facebook/dinov2-small", 518, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("facebook/dinov2-small", 84, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ],
)
def test_agrees_with_transformers(pretrained, name, size, mean, std):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    backbone, pixels = pretrained(name, size), pixels_of(size)
    inputs = torch.tensor((pixels - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    options = {"interpolate_pos_encoding": True} if "google" in name else {}
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(name)(inputs, output_hidden_states=True, **options)
    assert_agree(
        stages(backbone, pixels),
        [*(h.numpy() for h in output.hidden_states[:2]), output.last_hidden_state[:, 0].numpy()],
    )


def as_input(backbone, pixels):
    shape = backbone.architecture
    normalised = (pixels - shape.pixel_mean) / shape.pixel_std
    return pytest.importorskip("torch").tensor(normalised.astype(np.float32)).permute(0, 3, 1, 2)


def stages_of_transformers(model, inputs):
    """The first block's input and output, and the feature."""
    torch, family = pytest.importorskip("torch"), model.config.model_type
    options = {} if family.startswith("dinov2") else {"interpolate_pos_encoding": True}
    if family == "vit_mae":  # It masks and shuffles patches, by the order of this noise.
        model.config.mask_ratio = 0.0
        options["noise"] = torch.arange((inputs.shape[-1] // model.config.patch_size) ** 2).repeat(len(inputs), 1) * 1.0
    tower = model.vision_model if hasattr(model, "vision_model") else model.base_model
    with torch.no_grad():
        output = tower.eval()(inputs, output_hidden_states=True, **options)
    feature = output.pooler_output if "lip" in family else output.last_hidden_state[:, 0]
    return [stage.numpy() for stage in (*output.hidden_states[:2], feature)]


@pytest.mark.parametrize(
    ("name", "sizes", "mean"),
    [
        ("google/siglip-base-patch16-224", (224, 96), 0.5),
        ("facebook/vit-mae-base", (224, 96), 0.485),
        ("facebook/dinov2-with-registers-small", (224, 84), 0.485),
    ],
)
def test_further_families_agree_with_transformers_on_real_weights(pretrained, name, sizes, mean):
    transformers = pytest.importorskip("transformers")
    backbones = [pretrained(name, size) for size in sizes]
    model = transformers.AutoModel.from_pretrained(name)
    for backbone, pixels in zip(backbones, map(pixels_of, sizes), strict=True):
        assert backbone.architecture.pixel_mean[0] == mean
        assert_agree(stages(backbone, pixels), stages_of_transformers(model, as_input(backbone, pixels)))


SMALL = {
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": PATCH,
    "image_size": SIZE,
}
TOWERS = {"vision_config": SMALL, "text_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}}


def random_model(kind, options, folder, **saving):
    """Every tensor is drawn, so that a bias or a scale in the wrong place shows."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**options))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    model.save_pretrained(folder, **saving)
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("CLIPModel", TOWERS),
        ("CLIPVisionModel", SMALL),
        ("CLIPVisionModelWithProjection", SMALL | {"hidden_act": "gelu"}),
        ("SiglipModel", TOWERS),
        ("SiglipVisionModel", SMALL),
        ("DeiTModel", SMALL),
        ("DeiTForImageClassificationWithTeacher", SMALL),
        ("ViTMAEForPreTraining", SMALL | {"decoder_num_hidden_layers": 1}),
        ("Dinov2WithRegistersModel", SMALL | {"num_register_tokens": 3}),
        ("Dinov2WithRegistersForImageClassification", SMALL),
    ],
)
def test_each_family_agrees_with_a_random_model_of_transformers(tmp_path, kind, options):
    model = random_model(kind, options, tmp_path)
    for size in (SIZE, 12, 28):
        backbone, pixels = load_weights(BackboneSettings(str(tmp_path), size)).backbone, pixels_of(size)
        assert_agree(stages(backbone, pixels), stages_of_transformers(model, as_input(backbone, pixels)))


@pytest.mark.parametrize("kind", ["SiglipVisionModel", "CLIPVisionModel", "Dinov2WithRegistersModel"])
def test_prompts_train_and_show_their_attention_on_each_kind_of_sequence(tmp_path, kind):
    random_model(kind, SMALL, tmp_path / "weights")
    fields = {"backbone__name": str(tmp_path / "weights"), "method__blocks": (1,), "scenario__phases": 1}
    result = c2.run(colour_config("powder", runtime__precision="bfloat16", **fields), tmp_path / "run", data=colours())
    assert result.report["rounds"][-1]["loss"] < result.report["rounds"][0]["loss"]
    assert c2.load(tmp_path / "run").attention(colours().images[:3]).shape == (3, 2, 2)


def test_patch_dropout_is_refused_where_the_feature_is_pooled_from_the_patches(tmp_path):
    random_model("SiglipVisionModel", SMALL, tmp_path)
    config = colour_config("powder", backbone__name=str(tmp_path), method__blocks=(1,), train__patch_dropout=0.5)
    with pytest.raises(c2.C2PromptError, match="needs a class token"):
        c2.run(config, data=colours())


def test_shards_are_the_same_weights(tmp_path):
    random_model("ViTModel", SMALL, tmp_path / "whole")
    random_model("ViTModel", SMALL, tmp_path / "shards", max_shard_size="6KB")
    whole, sharded = (load_weights(BackboneSettings(str(tmp_path / name), SIZE)) for name in ("whole", "shards"))
    first, *others = sorted((tmp_path / "shards").glob("*.safetensors"))
    assert others
    assert whole.fingerprint == sharded.fingerprint
    assert_identical(sharded.backbone, whole.backbone)
    first.unlink()
    with pytest.raises(C2PromptError, match=f"A whole {first.name} is needed"):
        load_weights(BackboneSettings(str(tmp_path / "shards"), SIZE))


@pytest.fixture(scope="module")
def timm():
    """timm imports torchvision, which does not go with every build of PyTorch, and which its ViT never calls."""
    pytest.importorskip("torch")
    if find_spec("timm") is None:
        pytest.skip("timm is not installed")
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    stand_ins = {} if find_spec("torchvision") else {f"torchvision{part}": MagicMock() for part in parts}
    if stand_ins:
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(stand_ins)
    try:
        return import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


@pytest.mark.parametrize(("tag", "size"), [("in21k", 224), ("in21k_ft_in1k", 224), ("in21k", 112), ("in21k", 256)])
def test_the_papers_checkpoints_agree_with_timm(timm, pretrained, tag, size):
    name = f"timm/vit_base_patch16_224.augreg_{tag}"
    backbone, pixels = pretrained(name, size), pixels_of(size)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0, img_size=size).eval()
    assert (backbone.architecture.pixel_mean, backbone.architecture.pixel_std) == ((0.5,) * 3,) * 2
    assert_agree(stages(backbone, pixels)[-1], model(as_input(backbone, pixels)).detach().numpy())


@pytest.fixture
def timm_folder(tmp_path):
    """Random weights under the key names and shapes of timm's VisionTransformer."""
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 26, WIDTH)}
    layers = {"patch_embed.proj": (WIDTH, 3, PATCH, PATCH), "norm": (WIDTH,), "head": (7, WIDTH)}
    for block in range(2):
        parts = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm2": (WIDTH,)}
        parts |= {"mlp.fc1": (MLP, WIDTH), "mlp.fc2": (WIDTH, MLP)}
        layers |= {f"blocks.{block}.{name}": shape for name, shape in parts.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(1)
    save_file(
        {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()},
        tmp_path / "model.safetensors",
    )
    config = {
        "architecture": "vit_base_patch16_224",
        "model_args": {"embed_dim": WIDTH, "depth": 2, "num_heads": 3, "patch_size": PATCH, "img_size": SIZE},
        "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.6, 0.5, 0.4]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def numpy_vit(tensors, pixels, prompt):
    """timm's forward pass in float64, with `prompt` joining the sequence before block 1."""
    from scipy.special import erf, softmax

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].astype(float).T + tensors[f"{name}.bias"]

    def norm(name, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * tensors[
            f"{name}.weight"
        ] + tensors[f"{name}.bias"]

    image = (pixels - [0.1, 0.2, 0.3]) / [0.6, 0.5, 0.4]
    patches = [image[y : y + PATCH, x : x + PATCH] for y in range(0, SIZE, PATCH) for x in range(0, SIZE, PATCH)]
    x = np.einsum("shwc,dchw->sd", patches, tensors["patch_embed.proj.weight"]) + tensors["patch_embed.proj.bias"]
    x = np.concatenate([tensors["cls_token"][0], x]) + tensors["pos_embed"][0]
    for block in ("blocks.0", "blocks.1"):
        x = np.concatenate([x[:1], prompt, x[1:]]) if block == "blocks.1" else x
        q, k, v = linear(f"{block}.attn.qkv", norm(f"{block}.norm1", x)).reshape(len(x), 3, 3, -1).transpose(1, 2, 0, 3)
        x = x + linear(f"{block}.attn.proj", np.hstack(softmax(q @ k.mT / 2, axis=-1) @ v))
        hidden = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
        x = x + linear(f"{block}.mlp.fc2", hidden * (1 + erf(hidden / np.sqrt(2))) / 2)
    return norm("norm", x)[0]


@pytest.mark.parametrize("unroll", [False, True])
def test_timm_layout_with_prompts_agrees_with_numpy(timm_folder, unroll):
    backbone = load_weights(BackboneSettings(str(timm_folder), SIZE)).backbone.prepared("float32", unroll, remat=unroll)
    pixels, prompts = pixels_of(SIZE), np.random.default_rng(2).normal(size=(2, 5, WIDTH)).astype(np.float32)
    expected = [
        numpy_vit(load_file(timm_folder / "model.safetensors"), *example)
        for example in zip(pixels, prompts, strict=True)
    ]
    assert_agree(backbone.finish(backbone.encode(pixels, 1), 1, {1: prompts}), np.array(expected))


def test_a_run_from_before_timms_positions_were_antialiased_keeps_its_own(timm_folder, tmp_path, monkeypatch):
    settings, images = BackboneSettings(str(timm_folder), 8), colours().images[:3]
    earlier = load_weights(settings, trained_with=load_weights(BackboneSettings(str(timm_folder), SIZE)).fingerprint)
    current = load_weights(settings)
    assert earlier.fingerprint != current.fingerprint
    grid = load_file(timm_folder / "model.safetensors")["pos_embed"][0, 1:]
    assert_identical(earlier.backbone.embedding["positions"][1:], resize_positions(grid, 2, antialias=False))

    config = colour_config("ncm", backbone__name=str(timm_folder))
    with monkeypatch.context() as patch:
        patch.setattr("c2prompt_jax.runner.experiment.load_weights", lambda *arguments: earlier)
        simulation = c2.Simulation(config, data=colours())
        first = c2.run(config, tmp_path / "run", data=colours())
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "run/results.json").unlink()
    assert scores(c2.run(config, tmp_path / "run", data=colours())) == scores(first)
    with reusing():  # As in a sweep that adds a seed to the stored run.
        c2.run(config, tmp_path / "run", data=colours())
        assert c2.run(config, data=colours()).report["provenance"]["weights_fingerprint"] == current.fingerprint
    exported = c2.load(c2.export(tmp_path / "run", tmp_path / "export"), backbone=timm_folder)
    assert_agree(exported.logits(images), simulation.model(play(simulation, 4)).logits(images))


def test_every_wrong_tensor_is_named(timm_folder):
    tensors = load_file(timm_folder / "model.safetensors")
    del tensors["blocks.1.mlp.fc1.bias"]
    tensors |= {"blocks.0.ls1.gamma": np.ones(WIDTH, np.float32), "norm.weight": np.ones(5, np.float32)}
    save_file(tensors, timm_folder / "model.safetensors")
    with pytest.raises(
        C2PromptError, match=r"fc1\.bias is missing; norm\.weight has shape \(5,\), not \(12,\); .*gamma is spare"
    ):
        load_weights(BackboneSettings(str(timm_folder), SIZE))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_checkpoints_load(timm_folder, dtype):
    expected = stages(load_weights(BackboneSettings(str(timm_folder), SIZE)).backbone, pixels_of(SIZE))
    tensors = load_file(timm_folder / "model.safetensors")
    save_file({name: tensor.astype(dtype) for name, tensor in tensors.items()}, timm_folder / "model.safetensors")
    assert_agree(
        stages(load_weights(BackboneSettings(str(timm_folder), SIZE)).backbone, pixels_of(SIZE)), expected, 0.05
    )


def test_unusable_backbones_are_refused(timm_folder):
    with pytest.raises(C2PromptError, match=r"backbone.image_size is 22.*such as 20"):
        load_weights(BackboneSettings(str(timm_folder), 22))
    os.truncate(timm_folder / "model.safetensors", 900)
    with pytest.raises(C2PromptError, match=r"whole model\.safetensors"):
        load_weights(BackboneSettings(str(timm_folder), SIZE))
    (timm_folder / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(C2PromptError, match="'resnet' model"):
        load_weights(BackboneSettings(str(timm_folder), SIZE))


def test_no_network_and_no_cache_is_one_message(tmp_path):
    process = launch(
        "--config=quickstart", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    )
    output = process.communicate()[0]
    assert process.returncode == 1
    assert output.startswith("Error: backbone.name is 'facebook/dinov2-small'")
    assert len(output.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_parameter_count_of_vit_b16():
    backbone = load_weights(BackboneSettings("random:vit_b16", 224)).backbone
    assert sum(leaf.size for leaf in jax.tree.leaves(backbone)) == 85_798_656
