"""The engines of this process, whatever its part: a server, a worker, or a host that follows another."""

from collections.abc import Callable
from typing import Any

import jax

from jetstream_pt import kernels, weights
from jetstream_pt.cluster import hosts, identity
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine import messages as m
from jetstream_pt.engine.engine import Engine
from jetstream_pt.engine.loop import EngineLoop
from jetstream_pt.engine.memory import free_bytes_per_device
from jetstream_pt.engine.startup import Replica, start_replicas
from jetstream_pt.errors import ConfigError
from jetstream_pt.sampling import SamplerSet
from jetstream_pt.service.jobs import JobMaker
from jetstream_pt.text import load_tokenizer

_CLOSE_SECONDS = 30.0


class Node:
    def __init__(
        self,
        config: EngineConfig,
        deliver: Callable[[EngineLoop, list[m.Output]], None],
        devices: list[Any] | None = None,
        *,
        is_worker: bool = False,
    ) -> None:
        self.config = config
        self.source = weights.open_model(config)
        self.tokenizer = load_tokenizer(self.source.tokenizer_path) if self.source.tokenizer_path else None
        self.hosts: hosts.Hosts | None = None
        self.replicas: list[Replica] = []
        if config.decode_workers:
            jax.config.update("jax_platforms", "cpu")  # Any accelerator here is a worker's.
            target = kernels.pick_target(jax.devices("cpu")[:1], config)
            self.samplers = SamplerSet(config, self.source.config.vocab_size, self.source.generation_config, target)
        else:
            self.hosts = hosts.join(config)
            moves_pages = is_worker or config.is_disaggregated or bool(config.prefill_workers)
            self.replicas, self.samplers = self._start_replicas(devices or jax.devices(), moves_pages)
        self.follows = bool(self.hosts and self.hosts.index)
        self.jobs = JobMaker(config, self.source, self.tokenizer, self.samplers)
        self.loops = [self._start_loop(replica.engine, deliver) for replica in self.replicas]
        if self.hosts:
            self.hosts.started(self.post_received)

    def engine_facts(self) -> identity.Facts | None:
        """What engines must agree on, whatever their meshes and sizes, for one to continue what another began."""
        if not self.replicas:
            return None
        page_size = self.replicas[0].engine.sizes.page_size
        return {"--paged_attention_page_size": str(page_size), **identity.weight_facts(self.source)}

    def post_received(self, batch: tuple[m.Message, ...]) -> None:
        """Posts messages from another process to this one's only engine. Grammars do not travel, so are made again."""
        self.loops[0].post(
            *(
                message._replace(constraint=self.jobs.constraint(message.request.params))
                if isinstance(message, m.Submit | m.Receive)
                else message
                for message in batch
            )
        )

    def check(self) -> None:
        """Raises EngineError if a host is lost, or a step has failed or hung."""
        if self.hosts:
            self.hosts.check()
        for loop in self.loops:
            loop.check()

    def close(self, *, failed: bool) -> None:
        if self.hosts:
            self.hosts.expect_partings()
        for loop in self.loops:
            loop.post(m.Stop())
        for loop in self.loops:
            loop.join(0 if failed else _CLOSE_SECONDS)
        if self.hosts:
            self.hosts.leave(failed=failed)

    def _start_replicas(self, devices: list[Any], moves_pages: bool) -> tuple[list[Replica], SamplerSet]:
        try:
            free_bytes = free_bytes_per_device([d for d in devices if d.process_index == jax.process_index()])
            if self.hosts:
                _check_one_engine(self.config)
                free_bytes = self.hosts.agree(identity.host_facts(self.config, self.source), free_bytes)
            return start_replicas(self.config, self.source, devices, free_bytes, moves_pages)
        except BaseException:
            if self.hosts:
                self.hosts.leave(failed=True)
            raise

    def _start_loop(self, engine: Engine, deliver: Callable[[EngineLoop, list[m.Output]], None]) -> EngineLoop:
        relay = self.hosts.relay if self.hosts and not self.follows else None
        return EngineLoop(engine, deliver, step_timeout=self.config.step_timeout, relay=relay, paced=self.follows)


def _check_one_engine(config: EngineConfig) -> None:
    if config.shard_on_batch or config.data_parallel_size > 1 or config.is_disaggregated:
        raise ConfigError(
            "hosts that share a model form one engine. For replicas or a separate prefill across hosts, "
            "start `jpt worker` on each and name them in --decode_workers or --prefill_workers"
        )
