"""`jpt plan`: whether a model fits a TPU slice, or which token buckets suit recorded traffic."""

import dataclasses
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jetstream_pt.cli.flags import parse
from jetstream_pt.config import EngineConfig, Settings, setting
from jetstream_pt.errors import ConfigError
from jetstream_pt.planning import compiler
from jetstream_pt.planning.slices import find_slice
from jetstream_pt.scheduling import buckets

if TYPE_CHECKING:
    from jetstream_pt.planning.plan import Plan

DOES_NOT_FIT = 2  # An exit status that a script can tell from a mistake in the flags.
_NO_MODEL = "-"  # Lets the engine's flags be read for --traffic, which needs no model.


@dataclass(frozen=True, kw_only=True)
class PlanConfig(Settings):
    """What to plan for."""

    topology: str = setting("", "TPU slice, such as v5e-8, v6e-4, v4-16, v5p-8 or v7x-8.")
    sequence_length: int | None = setting(
        None, "Tokens in each sequence that is counted. Default: --max_cache_length, or 2048.", low=2, high=1 << 24
    )
    prompt_length: int | None = setting(None, "How many of those are prompt, for the estimate. Default: half.", low=1)
    traffic: str = setting("", "A server's saved step sizes: gives the token buckets that pad them least instead.")
    num_buckets: int | None = setting(
        None, "Buckets to choose for --traffic. Default: as many as now.", low=1, high=buckets.MAX_BUCKETS
    )
    json: bool = setting(False, "Print one JSON object.")


def main(argv: list[str]) -> int:
    compiler.leave_hardware_alone()
    engine_config, config = parse([f"--model_name={_NO_MODEL}", *argv], EngineConfig, PlanConfig)
    for name in ("sequence_length", "prompt_length") if config.traffic else ("num_buckets",):
        if getattr(config, name):
            raise ConfigError(f"--{name} has no use {'with' if config.traffic else 'without'} --traffic")
    if config.traffic:
        print(_plan_buckets(engine_config, config))
        return 0

    if engine_config.model_name == _NO_MODEL:
        engine_config = dataclasses.replace(engine_config, model_name="")
    if not config.topology:
        raise ConfigError("give a slice to plan for, such as --topology=v5e-8, or a --traffic file")
    slice_ = find_slice(config.topology)
    compiler.require_compiler()
    from jetstream_pt.planning.plan import make_plan

    plan = make_plan(engine_config, slice_, config.sequence_length, config.prompt_length)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if config.json else describe(plan))
    return 0 if plan.fits else DOES_NOT_FIT


def describe(plan: "Plan") -> str:
    from jetstream_pt.engine.memory import gib

    def count(number: int, noun: str) -> str:
        return f"{number:,} {noun}{'' if number == 1 else 's'}"

    where = ", ".join([count(plan.chips, "chip"), count(plan.hosts, "host"), count(plan.replicas, "replica")])
    if not plan.fits:
        lines = [f"{plan.model} does not fit {plan.topology} ({where}): {plan.reason}."]
        if not plan.remedies:
            return f"{lines[0]}\nNo quantization or slice alone would hold it: try both, or shorter sequences."
        return "\n".join([*lines, "It would fit with any one of:", *(f"  {remedy}" for remedy in plan.remedies)])

    assert plan.estimate and plan.token_buckets and plan.collectives_per_layer is not None
    estimate, length = plan.estimate, plan.sequence_length
    collectives = ", ".join(count(number, kind) for kind, number in plan.collectives_per_layer.items())
    return f"""{plan.model} fits {plan.topology} ({where}).

Memory per chip
  weights             {gib(plan.weights_per_chip_bytes):>10}
  KV pool             {gib(plan.pool_per_chip_bytes):>10}
  slots and code      {gib(plan.state_per_chip_bytes):>10}
  temporaries         {gib(plan.temporaries_per_chip_bytes):>10}
  total               {gib(plan.hbm_per_chip_bytes):>10} of {gib(plan.hbm_limit_per_chip_bytes)}

Capacity              {count(plan.max_concurrent_sequences, "sequence")} of {length:,} tokens; {plan.slots:,} slots
Collectives per layer {collectives or "none"}
Token buckets         {", ".join(map(str, plan.token_buckets))}
Compile time          {plan.compile_seconds:.0f} s here ({plan.compile_cpu_seconds:.0f} CPU-s), {plan.programs} programs

Estimate, from the chip's published peaks; a real server will be slower
  load                {estimate.sequences:,} at once, {estimate.prompt_length:,} tokens in and \
{length - estimate.prompt_length:,} out
  decode step         {1000 * estimate.decode_step_seconds:.1f} ms
  output tokens/s     {estimate.output_tokens_per_second:,.0f}, prefill included"""


def _plan_buckets(engine_config: EngineConfig, config: PlanConfig) -> str:
    steps = buckets.load_traffic(config.traffic)
    if config.topology:
        find_slice(config.topology)
    from jetstream_pt.engine.sizes import token_buckets

    now = token_buckets(engine_config, on_host=not config.topology).kept
    best = buckets.best_buckets(steps, config.num_buckets or len(now))
    before, after = buckets.padding_waste(steps, now), buckets.padding_waste(steps, best)
    if config.json:
        figures = {"buckets_before": now, "waste_before": before, "buckets": best, "waste_after": after}
        return json.dumps({"version": 1, "steps": sum(steps.values()), **figures}, indent=2)
    return (
        f"Padding in {sum(steps.values()):,} recorded steps\n"
        f"  now   {before:6.1%}  --token_buckets={','.join(map(str, now))}\n"
        f"  best  {after:6.1%}  --token_buckets={','.join(map(str, best))}"
    )
