"""Starts workers as Ray actors, one on each host, for a server or a terminal in this process to drive."""

import contextlib
import dataclasses
import json
import logging
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from jetstream_pt.cluster.placement import Host, RayConfig, place
from jetstream_pt.cluster.ray_runtime import original_errors, ray_session
from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError, JetstreamError

logger = logging.getLogger(__name__)

_PLACED_BY_HAND = (
    *("coordinator_address", "prefill_workers", "decode_workers"),
    *("prefill_devices", "prefill_replicas", "data_parallel_size", "shard_on_batch"),
)


@contextlib.contextmanager
def launched(config: EngineConfig, ray_config: RayConfig) -> Iterator[EngineConfig]:
    """Yields the settings for a `Service` here. Without --use_ray they are `config` itself, and nothing is started."""
    if not ray_config.use_ray:
        yield config
        return
    for name in _PLACED_BY_HAND:
        if getattr(config, name) != getattr(EngineConfig, name):
            raise ConfigError(f"--{name} cannot be combined with --use_ray, which places one engine on each slice")
    with ray_session(ray_config.ray_address) as ray, contextlib.ExitStack() as actors:
        plain = dataclasses.replace(config, is_disaggregated=False, num_hosts=0)
        engines = [_start(ray, actors, hosts, plain, ray_config) for hosts in place(ray.nodes(), config, ray_config)]
        decode, *prefill = (_address(ray, starting) for starting in engines)
        yield dataclasses.replace(plain, decode_workers=(decode,), prefill_workers=tuple(prefill))


def _start(
    ray: Any, actors: contextlib.ExitStack, hosts: list[Host], config: EngineConfig, ray_config: RayConfig
) -> list:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    handles = []
    for host in hosts:
        environment = {} if host.chips else {"JAX_NUM_CPU_DEVICES": str(ray_config.worker_chips or 1)}
        options = {
            "num_cpus": 0,
            "max_concurrency": 2,  # `run` never returns, and `address` is asked beside it.
            "resources": {"TPU": host.chips} if host.chips else {},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(host.node_id, soft=False),
            "runtime_env": {"env_vars": environment},
        }
        handles.append(ray.remote(_HostActor).options(**options).remote())
        actors.callback(ray.kill, handles[-1])
    flags = [dataclasses.asdict(config) for _ in hosts]
    if len(hosts) > 1 and not hosts[0].chips:  # The hosts of a TPU slice find each other.
        coordinator = f"{hosts[0].address}:{ray.get(handles[0].free_port.remote(hosts[0].address))}"
        for index, each in enumerate(flags):
            each.update(coordinator_address=coordinator, num_hosts=len(hosts), host_index=index)
    log_level = logging.getLogger("jetstream_pt").level or logging.INFO
    for handle, each, host in zip(handles, flags, hosts, strict=True):
        handle.run.remote(json.dumps(each), host.address, log_level)
    return [handle.address.remote() for handle in handles]


def _address(ray: Any, starting: list) -> str:
    """Returns the address of whichever host turns out to be host 0. The others answer only if they fail."""
    (first,), _ = ray.wait(starting)
    try:
        with original_errors():
            return ray.get(first)
    except ray.exceptions.RayError as died:
        raise ConfigError(f"a host's actor failed to start; see its log: {str(died).splitlines()[0]}") from died


class _HostActor:
    def __init__(self) -> None:
        self._address: Future[str] = Future()

    def free_port(self, host: str) -> int:
        with socket.create_server((host, 0)) as probe:
            return probe.getsockname()[1]

    def address(self) -> str:
        """Waits until the worker listens, or raises why it could not start."""
        return self._address.result()

    def run(self, flags: str, host: str, log_level: int) -> None:
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("jetstream_pt").setLevel(log_level)
        try:
            from jetstream_pt.cluster.roles import run_worker

            run_worker(EngineConfig(**json.loads(flags)), f"{host}:0", self._address.set_result)
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, JetstreamError))
            if self._address.done():
                os._exit(1)  # Closes its links and frees its chips, which a hung step would otherwise keep.
            self._address.set_exception(ConfigError(str(error) or type(error).__name__))
