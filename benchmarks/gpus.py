"""GPUs that XLA can compile for without one being present, and a model of how long a compiled program takes on them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh


class Gpu(NamedTuple):
    """The first figures are NVIDIA's. The rates are what large kernels are assumed to reach."""

    name: str
    capability: tuple[int, int]
    memory_gb: int
    multiprocessors: int
    shared_memory: int
    l2_cache: int
    precision: str
    bytes_per_second: float
    half_flops: float
    full_flops: float

    def device(self) -> jax.Device:
        threads = 2048 if self.capability >= (8, 0) else 1024
        description = f"""
            platform_name: "CUDA" device_description_str: "{self.name}" dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
                device_memory_size: {self.memory_gb * 10**9} memory_bandwidth: {round(1.2 * self.bytes_per_second)}
                core_count: {self.multiprocessors} fpus_per_core: {threads // 16} clock_rate_ghz: 1.8
                l2_cache_size: {self.l2_cache} shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block: 49152 shared_memory_per_block_optin: {self.shared_memory - 1024}
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""
        return topologies.get_topology_desc(self.name, "cuda", target_config=description, topology="1x1x1").devices[0]

    def targeted(self) -> AbstractContextManager[None]:
        """From JAX 0.11 on, Pallas must be told which GPU it compiles for, if that is not present."""
        return use_abstract_mesh(
            AbstractMesh((), (), abstract_device=AbstractDevice(f"NVIDIA {self.name}", None, "gpu"))
        )


GPUS = {
    "h100": Gpu("H100", (9, 0), 80, 132, 228 * 1024, 50 * 2**20, "bfloat16", 2.8e12, 700e12, 50e12),
    "t4": Gpu("T4", (7, 5), 16, 40, 64 * 1024, 4 * 2**20, "float32", 0.25e12, 45e12, 6e12),
}

_LAUNCH_SECONDS = 2e-6
_TABLE_BYTES = 1e9  # A kernel touches only a batch's rows of an array this large.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<kind>[a-z-]+)\((?P<operands>.*?)\)(?:, |$)")
_ARRAY = re.compile(r"\b(?:pred|b?f|[su])(\d*)\[([\d,]*)\]")


class Kernel(NamedTuple):
    kind: str
    bytes: int
    flops: int
    seconds: float
    line: str


def kernels_of(program: str, gpu: Gpu) -> list[Kernel]:
    """The kernels in an optimised program's text. A loop counts once, and a branch as its slowest side."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def run(computation: str) -> Iterator[Kernel]:
        types = {}
        for line in bodies[computation].splitlines():
            if not (found := _INSTRUCTION.match(line)):
                continue
            types[found["name"]] = found["type"]
            if found["kind"] in ("while", "call", "conditional"):
                called = re.findall(r"%([\w.-]+)", line[found.end() :])
                yield from max((list(run(name)) for name in called if name in bodies), key=seconds_of)
            elif found["kind"] in ("fusion", "custom-call", "copy"):
                operands = [types.get(name, "") for name in re.findall(r"%([\w.-]+)", found["operands"])]
                yield _kernel(line, found["type"], operands, gpu)

    return list(run(re.search(r"^ENTRY %(\S+)", program, re.MULTILINE)[1]))


def seconds_of(kernels: list[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def shares_of_time(kernels: list[Kernel]) -> dict[str, float]:
    seconds = Counter[str]()
    for kernel in kernels:
        seconds[kernel.kind] += kernel.seconds
    return {kind: round(part / seconds.total(), 3) for kind, part in seconds.most_common()}


def _kernel(line: str, result: str, operands: list[str], gpu: Gpu) -> Kernel:
    """It takes as long as its memory traffic or its arithmetic, whichever is slower."""
    written = _bytes(re.sub(r"s8\[\d+\]", "", result))  # cuBLAS's scratch space is not traffic.
    written *= written < _TABLE_BYTES
    moved = written + sum(size if size < _TABLE_BYTES else written for size in map(_bytes, operands))
    kind, flops = "transposes" if "transpose" in line.partition("=")[0] else "other", 0
    if "__cublas" in line:
        contracted = re.findall(r"\d+", re.search(r'"lhs_contracting_dimensions":\[([^]]*)', line)[1])
        flops = 2 * math.prod(_shape(result)) * math.prod(_shape(operands[0])[int(axis)] for axis in contracted)
        kind = "products with weights" if '"lhs_batch_dimensions":[]' in line else "batched products"
    rate = gpu.full_flops if operands and operands[0].startswith("f32") else gpu.half_flops
    return Kernel(kind, moved, flops, max(moved / gpu.bytes_per_second, flops / rate, _LAUNCH_SECONDS), line)


def _shape(array_type: str) -> list[int]:
    return [int(size) for size in _ARRAY.search(array_type)[2].split(",") if size]


def _bytes(array_types: str) -> int:
    return sum(int(found[1] or 8) // 8 * math.prod(_shape(found[0])) for found in _ARRAY.finditer(array_types))
