import pytest

from jetstream_pt.cluster.placement import RayConfig, place
from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError


def node(name, slice_name=None, kind="v5litepod-8", alive=True):
    labels = {"ray.io/tpu-slice-name": slice_name, "ray.io/tpu-pod-type": kind} if slice_name else {}
    resources = {"TPU": 4.0} if slice_name else {}
    return {"NodeID": name, "NodeManagerAddress": name, "Alive": alive, "Resources": resources, "Labels": labels}


HEAD = node("head")
TPUS = [HEAD, node("a0", "a"), node("b0", "b"), node("a1", "a"), node("b1", "b"), node("old", "a", alive=False)]
TPUS += [node(f"c{index}", "c", "v4-32") for index in range(4)]


def placed(nodes, num_hosts=0, is_disaggregated=False, **flags):
    config = EngineConfig(model_id="m", num_hosts=num_hosts, is_disaggregated=is_disaggregated)
    return [[host.node_id for host in hosts] for hosts in place(nodes, config, RayConfig(use_ray=True, **flags))]


def test_an_engine_takes_one_whole_slice():
    assert placed(TPUS) == [["a0", "a1"]]
    for flags in ({"tpu_chips": 16}, {"num_hosts": 4, "worker_chips": 4}, {"tpu_generation": "v4"}):
        assert placed(TPUS, **flags) == [["c0", "c1", "c2", "c3"]]


def test_the_named_slice_decodes_and_another_prefills():
    assert placed(TPUS, is_disaggregated=True, tpu_chips=16, decode_pod_slice_name="b") == [["b0", "b1"], ["a0", "a1"]]


def test_without_tpus_hosts_are_spread_over_the_nodes():
    assert placed([HEAD, node("other")], tpu_chips=6, worker_chips=2) == [["head", "other", "head"]]
    assert placed([HEAD], is_disaggregated=True) == [["head"], ["head"]]


@pytest.mark.parametrize(
    ("nodes", "flags", "cause"),
    [
        (TPUS, {"tpu_chips": 12}, "a: 2 hosts of 4 chips"),
        (TPUS, {"is_disaggregated": True, "decode_pod_slice_name": "z"}, "2 whole slice"),
        (TPUS, {"decode_pod_slice_name": "a"}, "needs --is_disaggregated"),
        ([HEAD], {"tpu_chips": 16}, "no TPU"),
        ([HEAD], {"tpu_generation": "v4"}, "no TPU"),
        ([HEAD], {"is_disaggregated": True, "num_hosts": 3}, "half"),
    ],
)
def test_what_cannot_be_placed_is_refused(nodes, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        placed(nodes, **flags)
