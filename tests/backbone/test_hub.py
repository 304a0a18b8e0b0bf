"""What the Hugging Face Hub may answer, from a stand-in for it on the loopback interface."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

import c2prompt_jax as c2
from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.base.messages import audience
from c2prompt_jax.base.settings import BackboneSettings
from tests.pictures import serving

COMMIT, WIDTH = "a" * 40, 6
CONFIG = {"model_type": "vit", "hidden_size": WIDTH, "intermediate_size": 10, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 8}


def vit_tensors():
    square = ("attention.query", "attention.key", "attention.value", "output.dense")
    layers = {f"attention.{name}": (WIDTH, WIDTH) for name in square} | {"intermediate.dense": (10, WIDTH)}
    layers |= {"output.dense": (WIDTH, 10), "layernorm_before": (WIDTH,), "layernorm_after": (WIDTH,)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in layers.items()}
    layers |= {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, 4, 4)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 5, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `files`, or answers everything with the status and error code in `refusal`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            content = server.files.get(self.path.rpartition("/")[2])
            status, code = server.refusal or ((404, "EntryNotFound") if content is None else (200, None))
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content or b"").hexdigest()}
            headers |= {"X-Error-Code": code, "Content-Length": len(content) if status == 200 else 0}
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            return content if status == 200 else b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with serving(Handler) as server:
        server.requests, server.refusal = [], None
        server.files = {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": save(vit_tensors())}
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The Hub's client waits between its own attempts.
        yield server


def load():
    with audience(quiet=True) as listening:
        return load_weights(BackboneSettings("someone/vit", 8)), listening.notes


def test_the_preprocessor_is_optional_and_the_hub_is_asked_once(hub):
    weights, notes = load()
    assert (weights.revision, weights.backbone.architecture.pixel_mean) == (COMMIT, (0.5, 0.5, 0.5))
    assert "has no preprocessor_config.json" in notes[0]
    hub.requests.clear()
    assert load()[0].fingerprint == weights.fingerprint
    assert not hub.requests


def test_shards_and_a_preprocessor_are_fetched(hub):
    tensors = vit_tensors()
    shard_of = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    del hub.files["model.safetensors"]
    for shard in set(shard_of.values()):
        hub.files[shard] = save({name: tensors[name] for name in tensors if shard_of[name] == shard})
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    hub.files["preprocessor_config.json"] = b'{"image_mean": [0.1, 0.2, 0.3]}'
    weights, notes = load()
    assert (weights.backbone.architecture.pixel_mean, notes) == ((0.1, 0.2, 0.3), [])
    assert sum(leaf.sum() for leaf in jax.tree.leaves(weights.backbone)) == pytest.approx(
        sum(tensor.sum() for tensor in tensors.values()), abs=1e-3
    )


def test_a_shard_must_lie_beside_its_index(hub):
    del hub.files["model.safetensors"]
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../elsewhere.safetensors"}}'
    with pytest.raises(c2.C2PromptError, match="names files beside it"):
        load()


@pytest.mark.parametrize(
    ("refusal", "remedy"),
    [
        ((401, "GatedRepo"), r"Accept its terms at https://huggingface\.co/someone/vit.*HF_TOKEN"),
        ((403, "GatedRepo"), "Accept its terms"),
        ((429, None), "limits this machine's requests.*Wait"),
        ((404, "RepoNotFound"), "no such public repository"),
        ((500, None), "Check the name and the network"),
    ],
)
def test_each_refusal_has_its_remedy(hub, refusal, remedy):
    hub.refusal = refusal
    with pytest.raises(c2.C2PromptError, match=remedy):
        load()


def test_pickled_weights_are_not_fetched_and_have_a_remedy(hub):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    with pytest.raises(c2.C2PromptError, match=r"\.bin.*save_pretrained"):
        load()
    assert not any(".bin" in path for path in hub.requests)
