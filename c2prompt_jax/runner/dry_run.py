"""`--dry-run`: says what a run would do and cost. The data is prepared, and nothing is trained or saved."""

from typing import Any

from ml_collections import ConfigDict

from c2prompt_jax.base.machine import allow_cpu, plain_failures
from c2prompt_jax.base.messages import amount, audience, say
from c2prompt_jax.runner import display
from c2prompt_jax.runner.costs import estimate_costs
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.results import client_memory_bytes


def dry_run(config: ConfigDict) -> None:
    allow_cpu()
    with audience(), plain_failures():
        engine = Engine.of(config)
        experiment, execution = engine.experiment, engine.execution
        engine.show_plan()
        costs = estimate_costs(engine)

        batches = f"{execution.batch_size} images in micro-batches of {execution.micro_batch}"
        steps = ", ".join(f"{count:,} of {purpose}" for purpose, count in costs.steps.items())
        say(f"Steps: {steps or 'none'}; {batches}")
        parts = ", ".join(f"{purpose} {flops / 1e12:,.3f}" for purpose, flops in costs.flops.most_common() if flops)
        say(f"Compute: {costs.flops.total() / 1e12:,.3f} TFLOP ({parts})")
        say(f"Traffic: {amount(costs.journal.bytes_up)} up, {amount(costs.journal.bytes_down)} down")
        cache = amount(experiment.data.store.cached_bytes)
        stored = f"{amount(2 * costs.state_bytes)} for two checkpoints, {amount(costs.export_bytes)} for an export"
        say(f"Disk: {stored}, {cache} of decoded images in the cache")
        display.show_client_memory(client_memory_bytes(engine.server))
        say(f"Kept on each device: {', '.join(execution.kept) or 'nothing'} ({amount(execution.kept_bytes)})")
        say("Compiling the training steps, to measure their memory...")
        for purpose, program in costs.programs.items():
            say(f"Memory for {purpose}, with the weights and what is kept: {amount(peak_bytes(program))}")


def peak_bytes(program: Any) -> int:
    """By the compiler's analysis of a traced program."""
    memory = program.lower().compile().memory_analysis()
    return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes)
