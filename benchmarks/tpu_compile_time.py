"""CPU-seconds to compile every program that serves Llama-3-8B on a v5e-8. Needs libtpu, and no TPU."""

import time

from jetstream_pt.config import EngineConfig
from jetstream_pt.planning import compiler
from jetstream_pt.planning.slices import find_slice

TARGET_SECONDS = 120


def main() -> int:
    if not compiler.has_compiler():
        raise SystemExit(compiler.NO_COMPILER)
    compiler.leave_hardware_alone()
    from jetstream_pt import weights
    from jetstream_pt.planning.fit import fit

    config = EngineConfig(model_name="llama-3", size="8b")
    programs = fit(config, weights.open_model(config, config_only=True), find_slice("v5e-8"), 2048).programs().all()
    print(f"{'program':16}{'trace':>8}{'compile':>9}")
    began = time.process_time()
    for program in programs:
        started = time.process_time()
        lowered = program.lower()
        traced = time.process_time()
        lowered.compile()
        print(f"{program.name:16}{traced - started:8.1f}{time.process_time() - traced:9.1f}", flush=True)
    total = time.process_time() - began
    print(f"{len(programs)} programs in {total:.0f} CPU-seconds; the target is {TARGET_SECONDS}")
    return int(total >= TARGET_SECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
