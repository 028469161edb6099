"""One invocation of the serving client: warm-up, a run for each rate, and the reports."""

import importlib.util
import logging
import tempfile
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from jetstream_pt.bench import report
from jetstream_pt.bench.clients import connect
from jetstream_pt.bench.datasets import find_tokenizer, load_prompts
from jetstream_pt.bench.load import run_load, warmup_prompts
from jetstream_pt.bench.settings import MAX_RATES, ClientConfig, DatasetConfig, RunConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.serving.listening import raise_file_limit

logger = logging.getLogger(__name__)


async def run(server: ClientConfig, dataset: DatasetConfig, config: RunConfig) -> bool:
    """Returns whether every measured request succeeded."""
    outputs = Path(config.request_outputs_file_path or Path(tempfile.gettempdir(), "request-outputs.json"))
    # Found out now, not after an hour's run.
    for path in (outputs, Path(config.plot)):
        if not path.parent.is_dir():
            raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
    if config.plot and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")

    tokenizer = find_tokenizer(dataset)
    prompts = load_prompts(dataset, tokenizer)
    mode = "sampled" if config.warmup_first and config.warmup_mode == "none" else config.warmup_mode
    if server.base_url:  # Each open request is a connection.
        raise_file_limit(config.max_concurrency or len(prompts))
    runs: dict[float, report.Metrics] = {}
    async with connect(server) as client:
        if warmup := [prompt.disguised(MAX_RATES) for prompt in warmup_prompts(prompts, mode)]:
            logger.info("warming up with %d requests", len(warmup))
            await run_load(client, warmup, concurrency=config.max_concurrency)

        for number, rate in enumerate(config.rates()):
            batch = [prompt.disguised(number) for prompt in prompts] if number else prompts
            with tqdm(total=len(batch), unit="request", leave=False, disable=config.disable_tqdm or None) as bar:
                outcomes = await run_load(
                    client, batch, rate=rate, concurrency=config.max_concurrency, seed=dataset.seed, on_done=bar.update
                )
            runs[rate] = report.measure(outcomes)
            heading = f"Request rate: {rate:g} requests/s" if rate else "Request rate: all at once"
            print(heading, *report.report_lines(runs[rate]), "", sep="\n", flush=True)
            for error, count in Counter(outcome.error for outcome in outcomes if outcome.error).most_common(3):
                logger.error("%d requests failed with %r", count, error)
            if config.save_result:
                path = report.save_result(runs[rate], rate, server.model, dataset.tokenizer, config.metadata())
                logger.info("wrote %s", path)
            if config.save_request_outputs:
                report.save_outputs(outputs, outcomes, tokenizer)
                logger.info("wrote %s", outputs)
    if config.plot:
        report.save_plot(config.plot, runs)
    return not any(metrics["failed"] for metrics in runs.values())
