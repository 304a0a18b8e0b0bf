"""Runs some of fed-mammoth's functions on small arrays, and writes their inputs and results to samples/.

python -m tests.write_mammoth_numbers CHECKOUT   # of aimagelab/fed-mammoth at 09a9508, whose code this runs
"""

import ast
import copy
import sys
from pathlib import Path
from types import MethodType, SimpleNamespace
from unittest import mock

import numpy as np
import torch

CLIENTS, INPUTS, OUTPUTS, RANK = 3, 6, 4, 2
FILE = Path(__file__).with_name("samples") / "fed_mammoth.npz"


def functions_in(file):
    """Its functions and methods by name, without the imports of the file."""
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "SGD": torch.optim.SGD}
    names |= {"deepcopy": copy.deepcopy, "tqdm": lambda items, desc: items, "super": mock.Mock()}
    for node in ast.walk(ast.parse((Path(sys.argv[1]) / "_models" / file).read_text())):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
            exec("from __future__ import annotations\n" + ast.unparse(node), names)
    return SimpleNamespace(**names)


def stand_in(**attributes):
    return mock.MagicMock(device="cpu", avg_type="weighted", reg_dtype_64=True, gram_dtype=torch.float64, **attributes)


def regmean():
    theirs, inputs, weights = functions_in("regmean.py"), torch.randn(CLIENTS, 9, INPUTS), []
    network, clients = torch.nn.ModuleDict({"head": torch.nn.Linear(INPUTS, OUTPUTS)}), []
    for rows in inputs:
        network.head.reset_parameters()
        client = stand_in(network=network, gram_modules=["head"], alpha_regmean=[0.5, 0.5], regmean_rounds=1)
        client.configure_mock(features={"head": torch.tensor([])}, augment=lambda x: x, forward=network.head)
        client.hook_handler = MethodType(theirs.hook_handler, client)
        theirs.end_round_client(client, [(rows, torch.zeros(9))])
        weights.append((state := copy.deepcopy(network.state_dict()))["head.weight"])
        clients.append({"state_dict": state, "grams": client.features, "num_train_samples": 9})
    theirs.end_round_server(stand_in(network=network, middle_names={"head.weight": "head"}), clients)
    return {"inputs": inputs, "weights": torch.stack(weights), "merged": network.head.weight}


def lorm():
    theirs, key = functions_in("lorm.py"), "layer.weight"
    a, b = torch.randn(CLIENTS, RANK, INPUTS), torch.randn(CLIENTS, OUTPUTS, RANK)
    diagonals, found = torch.rand(CLIENTS, INPUTS), {}
    clients = [
        {"cur_A": {key: own_a}, "cur_B": {key: own_b}, "grams": {"layer": diagonal.diag()}, "num_train_samples": 1}
        for own_a, own_b, diagonal in zip(a, b, diagonals, strict=True)
    ]
    network = torch.nn.ModuleDict({"layer": torch.nn.Linear(INPUTS, OUTPUTS, bias=False)})
    torch.nn.init.zeros_(network.layer.weight)
    server = stand_in(network=network, lora_keys=[key], head_keys=[], middle_names={key: "layer"})
    for factor in "AB":
        server.configure_mock(cur_train_matrix=factor, cur_A={key: a[0]}, cur_B={key: b[0]})
        with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(total_memory=1)):
            theirs.end_round_server(server, copy.deepcopy(clients))
        found[f"merged_{factor.lower()}"] = getattr(server, f"cur_{factor}")[key]
    server.configure_mock(gram_modules=["layer"], run_weights_gram=None, run_gram=None)
    for task, client in enumerate(clients):  # Here the three are tasks.
        server.configure_mock(cur_task=task, cur_A=client["cur_A"], cur_B=client["cur_B"])
        theirs.end_task_server(server, [client])
    return {"a": a, "b": b, "diagonals": diagonals, "over_tasks": server.optimization_dict[key], **found}


def fisher():
    layer, inputs, labels = torch.nn.Linear(INPUTS, OUTPUTS), torch.randn(9, INPUTS), torch.arange(9) % OUTPUTS
    layer.get_params = lambda: torch.cat([layer.weight.flatten(), layer.bias])
    layer.get_grads = lambda: torch.cat([layer.weight.grad.flatten(), layer.bias.grad])
    client = stand_in(network=SimpleNamespace(module=layer), cur_offset=0, cpt=OUTPUTS, logsoft=torch.nn.LogSoftmax(1))
    functions_in("fisheravg.py").end_round_client(client, [(inputs, labels)])
    return {"inputs": inputs, "labels": labels, "weight": layer.weight, "bias": layer.bias, "information": client.fish}


def pilora():
    """One class, which the last client lacks."""
    prototypes, means = torch.randn(CLIENTS, 1, INPUTS), torch.randn(CLIENTS - 1, 1, INPUTS)
    lora = SimpleNamespace(**{f"linear_{ab}_{qv}_0": torch.nn.Linear(1, 1) for ab in "ab" for qv in "qv"})
    clients = [
        {"qkv": lora, "proto": [prototype], "avg_feat": mean, "classes": [0] * len(mean), "num_train_samples": 1}
        for prototype, mean in zip(prototypes, [*means, []], strict=True)
    ]
    server = stand_in(cur_task=0, cpt=1, soft_temp=5, class_protos={0: [None]})
    functions_in("pilora.py").end_round_server(server, clients)
    return {"prototypes": prototypes[:, 0], "means": means[:, 0], "merged": server.class_protos[0][0][0]}


def distillation():
    lwf, target, (student, teacher) = functions_in("lwf.py"), functions_in("target.py"), 3 * torch.randn(2, 9, OUTPUTS)
    return {
        "student": student,
        "teacher": teacher,
        "lwf": lwf.modified_kl_div(*(lwf.smooth(logits.softmax(1), 2, 1) for logits in (teacher, student))),
        "target_client": target._KD_loss(student, teacher, 2),
        "target_server": target.kldiv(student, teacher, 20),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    cases = {case.__name__: case() for case in (regmean, lorm, fisher, pilora, distillation)}
    np.savez(FILE, **{f"{case}.{name}": each.detach() for case in cases for name, each in cases[case].items()})
