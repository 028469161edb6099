"""Prefill and decode on separate devices of one process, and in separate processes."""

import dataclasses
import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jetstream_pt.errors import ConfigError, EngineError
from jetstream_pt.params import SamplingParams
from tests.cluster.processes import free_port
from tests.lora import save_adapter
from tests.support import mixed_requests, outputs, start_llm, wait_until
from tests.tiny import save_tiny_model

LISTENING = r"Worker listening on (\S+)"
LONG = {"max_cache_length": 320}


def long_requests(count, seed):
    return mixed_requests(count, seed, longest_prompt=280, max_tokens=20)


def tokens(results):
    return [(result.token_ids, result.finish_reason) for result in results]


@pytest.mark.parametrize(
    "precision",
    [
        {},
        {"bf16_enable": True, "quantize_kv_cache": True},
        {"bf16_enable": True, "quantize_weights": True, "quantize_activation": True},
    ],
    ids=["float32", "int8", "int16"],
)
@pytest.mark.slow
def test_on_equal_meshes_the_output_is_bitwise_that_of_one_engine(folder, precision):
    prompts, params = long_requests(12, seed=1)
    with start_llm(folder, **LONG, **precision) as together:
        expected = outputs(together.generate(prompts, params))
    flags = {"is_disaggregated": True, "prefill_replicas": 2, "data_parallel_size": 2}
    with start_llm(folder, 4, paged_attention_total_num_pages=30, **flags, **LONG, **precision) as apart:
        compilations = apart.service.stats().compilations
        assert outputs(apart.generate(prompts, params)) == expected
        wait_until(lambda: apart.service.stats().pages_in_use == 0)
        assert apart.service.stats().compilations == compilations
        decoders = [replica.engine for replica in apart.service.replicas if not replica.prefills]
        assert all(engine.received_pages for engine in decoders)


@pytest.mark.parametrize("prefill_devices", [1, 4])
@pytest.mark.slow
def test_on_unequal_meshes_the_tokens_are_the_same_and_cached_pages_stay_put(folder, llm, prefill_devices):
    prompts, params = mixed_requests(6, seed=2, longest_prompt=100)
    with start_llm(folder, 5, is_disaggregated=True, prefill_devices=prefill_devices, max_cache_length=128) as apart:
        assert tokens(apart.generate(prompts, params)) == tokens(llm.generate(prompts, params))
        assert max(apart.service.replicas[0].engine.step_sizes) <= 4  # The decoder never prefilled.
        moved = [apart.service.stats().received_pages]
        for _ in range(2):
            apart.generate(range(100, 200), SamplingParams(max_tokens=3, ignore_eos=True))
            moved.append(apart.service.stats().received_pages)
        assert (moved[1] - moved[0], moved[2] - moved[1]) == (7, 1)

        deltas = queue.SimpleQueue()
        jobs = [apart.service.prepare(prompt, SamplingParams(ignore_eos=True)) for prompt in prompts * 3]

        def hang_up(delta):
            deltas.put(delta.finish_reason)
            if deltas.qsize() == 12:  # By now there are sequences at every stage.
                for job in jobs:
                    apart.service.cancel(job)

        for job in jobs:
            apart.service.submit(job, hang_up)
        wait_until(lambda: deltas.qsize() >= 12 and not apart.service.stats().pages_in_use)


def test_one_device_cannot_be_split(folder):
    with pytest.raises(ConfigError, match="both stages"):
        start_llm(folder, is_disaggregated=True)


@pytest.mark.slow
def test_losing_prefill_workers_loses_no_request_and_no_page(folder, spawn, tmp_path):
    prompts, params = long_requests(36, seed=3)
    params[::3] = [dataclasses.replace(each, lora_adapter="a") for each in params[::3]]
    save_adapter(folder, tmp_path / "a", target_modules="all-linear")
    adapter, room = {"lora_modules": f"a={tmp_path / 'a'}", **LONG}, {"max_loras": 1, "max_lora_rank": 4, **LONG}
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    doomed, survivor = (spawn("worker", folder, listen=address, **room) for address in addresses)
    with start_llm(folder, **adapter) as together:
        expected = outputs(together.generate(prompts, params))
    with start_llm(folder, prefill_workers=addresses, **adapter) as apart:
        service = apart.service
        socket.create_connection(("127.0.0.1", int(addresses[1].split(":")[1]))).close()  # A probe does no harm.

        def killing(victim, prompts, params):
            """Kills it once some of its sequences have moved, while others are leased and others wait."""
            moved = service.stats().received_pages
            with ThreadPoolExecutor() as threads:
                running = threads.submit(apart.generate, prompts, params)
                wait_until(lambda: service.stats().received_pages > moved + 20)
                victim.kill()
                assert not running.done()
                return running.result()

        assert outputs(killing(doomed, prompts, params)) == expected
        wait_until(lambda: service.stats().pages_in_use == 0)

        back = spawn("worker", folder, listen=addresses[0], **room)
        fresh = [dataclasses.replace(each, cache_salt="fresh") for each in params]
        assert outputs(killing(survivor, prompts, fresh)) == expected  # The decoder may have to prefill for itself.
        back.wait_for("A server has connected")
        wait_until(lambda: service.stats().slots == 8 and service.stats().pages_in_use == 0)
        assert outputs(apart.generate(prompts, params)) == expected
    back.popen.terminate()
    assert back.status() == 0


@pytest.mark.slow
def test_a_worker_checks_its_server_and_outlives_it(folder, llm, spawn, tmp_path):
    worker = spawn("worker", folder, listen="127.0.0.1:0", max_cache_length=128)
    address = worker.wait_for(LISTENING)
    with pytest.raises(ConfigError, match="--bf16_enable is True on this server and False on the worker"):
        start_llm(folder, decode_workers=[address], bf16_enable=True)
    with pytest.raises(ConfigError, match=r"weight \S+ is missing on this server"):
        start_llm(save_tiny_model(tmp_path / "m"), prefill_workers=[address], internal_use_random_weights=True)

    # A server that dies with leases outstanding: its decoder is kept from asking for the pages.
    with start_llm(folder, prefill_workers=[address], max_cache_length=128) as stuck:
        stuck.service.replicas[0].engine.take_notices = list
        for token in range(5, 10):
            stuck.service.submit(stuck.service.prepare([token] * 50, SamplingParams(ignore_eos=True)), lambda _: None)
        wait_until(lambda: stuck.service.stats().waiting == 1 and stuck.service.stats().receiving == 4)
        stuck.service.node.remotes[0].close()

        prompts, params = mixed_requests(6, seed=4)
        params[0] = dataclasses.replace(params[0], num_beams=3, n=2)
        params[1] = dataclasses.replace(params[1], guidance_scale=2, negative_prompt="the dog")
        with start_llm(folder, decode_workers=[address]) as front:
            assert (front.service.replicas, front.service.stats().pages_in_use) == ([], 0)
            assert outputs(front.generate(prompts, params)) == outputs(llm.generate(prompts, params))
            worker.popen.send_signal(signal.SIGKILL)
            with pytest.raises(EngineError, match=f"worker {address} is lost"):
                front.generate(prompts, params)
