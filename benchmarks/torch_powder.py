"""Powder's training step in PyTorch, written twice over: as the published procedure, and as an expert would tune it."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCKS, TOP_TASKS, TEMPERATURE = (4, 5, 6), 3, 3.0


def tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))


def linear(*layers: Any) -> nn.Linear:
    """One layer from the columns of one or more of ours."""
    kernel, bias = (np.concatenate([layer[part] for layer in layers], axis=-1) for part in ("kernel", "bias"))
    module = nn.Linear(*kernel.shape)
    module.load_state_dict({"weight": tensor(kernel.T), "bias": tensor(bias)})
    return module


def layer_norm(layer: Any) -> nn.LayerNorm:
    module = nn.LayerNorm(len(layer["scale"]), eps=1e-6)
    module.load_state_dict({"weight": tensor(layer["scale"]), "bias": tensor(layer["bias"])})
    return module


class Block(nn.Module):
    def __init__(self, weights: Any, heads: int, fused: bool) -> None:
        super().__init__()
        self.heads, self.fused = heads, fused
        self.attention_norm, self.mlp_norm = layer_norm(weights["attention_norm"]), layer_norm(weights["mlp_norm"])
        self.qkv, self.output = linear(weights["query"], weights["key"], weights["value"]), linear(weights["output"])
        self.mlp = nn.Sequential(linear(weights["expand"]), nn.GELU(), linear(weights["contract"]))

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            attended = functional.scaled_dot_product_attention(q, k, v)
        else:
            attended = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        tokens = tokens + self.output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class ViT(nn.Module):
    def __init__(self, backbone: Any, fused: bool) -> None:
        super().__init__()
        shape, embedding = backbone.architecture, backbone.embedding
        self.patch, self.patches = shape.patch, linear(embedding["patches"])
        self.class_token, self.positions = (
            nn.Parameter(tensor(embedding[name])) for name in ("class_token", "positions")
        )
        self.norm = layer_norm(backbone.final_norm)
        self.blocks = nn.ModuleList(
            Block(
                {name: {part: leaf[index] for part, leaf in layer.items()} for name, layer in backbone.blocks.items()},
                shape.heads,
                fused,
            )
            for index in range(shape.depth)
        )

    def forward(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        patches = pixels.unflatten(1, (-1, self.patch)).unflatten(3, (-1, self.patch)).transpose(2, 3)
        tokens = self.patches(patches.flatten(3).flatten(1, 2))
        tokens = torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], 1) + self.positions
        for index, block in enumerate(self.blocks):
            if prompts is not None and index in BLOCKS:
                tokens = torch.cat([tokens, prompts[:, BLOCKS.index(index)]], 1)
            tokens = block(tokens)
        return self.norm(tokens[:, 0])


class Learner(nn.Module):
    """One client's slot and head."""

    def __init__(self, state: Any, task: int) -> None:
        super().__init__()
        self.slot = nn.ParameterDict({name: tensor(leaf[task]) for name, leaf in state.pool.items()})
        self.head = linear({"kernel": state.heads["weight"][task].T, "bias": state.heads["bias"][task]})
        relations = tensor(state.relations)
        rows = relations[relations[task].topk(min(TOP_TASKS, len(relations))).indices]
        self.own_share = nn.Buffer(rows[:, task].clone())
        rows[:, task] = 0
        for name, leaf in state.pool.items():
            self.register_buffer(f"others_{name}", torch.tensordot(rows, tensor(leaf), 1))

    def forward(self, vit: ViT, pixels: Tensor, query: Tensor) -> Tensor:
        keys, attention, values = (
            self.get_buffer(f"others_{name}") + torch.einsum("t,...->t...", self.own_share, self.slot[name])
            for name in "KAP"
        )
        attended = functional.normalize(query[:, None, None, None] * attention, dim=-1)
        alpha = torch.einsum("btend,tend->bten", attended, functional.normalize(keys, dim=-1))
        return self.head(vit(pixels, torch.einsum("bten,tenld->beld", alpha, values) / len(keys))).float()


@dataclass
class Client:
    student: Learner
    teacher: Learner
    optimizer: torch.optim.Optimizer
    pixels: Tensor
    labels: Tensor
    self_relation: Tensor


class Powder:
    """Takes the clients in turn. Their batches are on the device already, so loading and cropping cost it nothing.

    As published, it is float32, the student and the teacher each make a query pass, and the backbone gets gradients
    that nothing uses. Tuned, it has one query pass, a frozen backbone, fused attention and Adam, and bfloat16 on a GPU.
    """

    def __init__(
        self, backbone: Any, state: Any, batches: list[tuple[Any, Any]], tuned: bool, compiled: bool = False
    ) -> None:
        self.tuned, self.device = tuned, "cuda" if torch.cuda.is_available() else "cpu"
        self.mixed = tuned and self.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.vit = ViT(backbone, fused=tuned).to(self.device).requires_grad_(not tuned)
        if self.mixed:
            for layer in self.vit.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()
        if compiled:
            torch._dynamo.config.recompile_limit = 32
            for block in self.vit.blocks:
                block.compile(dynamic=False)
        self.clients = []
        for task, (pixels, labels) in enumerate(batches):
            student = Learner(state, task).to(self.device)
            optimizer = torch.optim.Adam(student.parameters(), 0.005, fused=tuned)
            arrays = (
                tensor(array).to(self.device) for array in (pixels, labels.astype(np.int64), state.self_relation[task])
            )
            self.clients.append(Client(student, copy.deepcopy(student), optimizer, *arrays))

    def steps(self, count: int) -> list[list[float]]:
        """The losses, [client][step]."""
        return [torch.stack([self.step(client) for _ in range(count)]).tolist() for client in self.clients]

    def step(self, client: Client) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.mixed):
            with torch.no_grad():
                query = self.vit(client.pixels)
                taught = client.teacher(self.vit, client.pixels, query if self.tuned else self.vit(client.pixels))
            logits = client.student(self.vit, client.pixels, query)
        others = torch.arange(logits.shape[1] - 1, device=self.device)
        others = others + (others >= client.labels[:, None])
        student, teacher = ((each.gather(1, others) / TEMPERATURE).log_softmax(1) for each in (logits, taught))
        divergence = (teacher.exp() * (teacher - student)).sum(1)
        weights = (1 - client.self_relation[client.labels]).softmax(0)
        loss = functional.cross_entropy(logits, client.labels) + TEMPERATURE**2 * (weights * divergence).sum()
        client.optimizer.zero_grad()
        loss.backward()
        client.optimizer.step()
        return loss.detach()

    def gflop_per_image(self) -> float:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        client = copy.deepcopy(self.clients[0])
        client.pixels, client.labels = client.pixels[:1], client.labels[:1]
        # The counter does not see inside fused attention on a CPU, nor inside compiled code.
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.compiler.set_stance("force_eager"),
            FlopCounterMode(display=False) as counter,
        ):
            self.step(client)
        return counter.get_total_flops() / 1e9
