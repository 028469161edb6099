import random
import socket
import struct
import time

import ml_dtypes
import numpy as np
import pytest

from jetstream_pt.cluster import codec, link
from jetstream_pt.engine import messages as m
from jetstream_pt.engine.stats import Stats
from jetstream_pt.errors import SamplerError
from jetstream_pt.request import PromptReport, Request, TokenEvent, TokenLogprob
from tests.support import mixed_requests


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as raw:
        near = link.Link(server.accept()[0])
        yield near, raw
        near.close()


def test_messages_arrive_as_they_were_sent(ends):
    near, far = ends[0], link.Link(ends[1])
    _, params = mixed_requests(6, seed=0)
    submits = tuple(m.Submit(Request(1, (5, 6), each, 9, frozenset({2}), "s"), lease=True) for each in params)
    event = TokenEvent(1, 7, "length", TokenLogprob(7, -0.1, ((7, -0.1), (8, float("-inf")))))
    for value in (submits, (), (event, m.Want(1, 2), m.Pages(1, None), m.Stop()), Stats({3: 4}, slots=2)):
        far.send(value)
        assert repr(near.receive()) == repr(value)

    keys = np.random.default_rng(0).normal(size=(4, 300, 500)).astype(ml_dtypes.bfloat16)[:, ::2]
    far.send(m.Pages(1, ({"k": keys},)))
    (part,) = near.receive().parts
    assert part["k"].dtype == keys.dtype and (part["k"] == keys).all()

    began = time.monotonic()
    far.send(TokenEvent(1, None, "error", prompt=PromptReport(16, began - 1000, 0), error=SamplerError("no")))
    failed = near.receive()
    assert repr(failed.error) == "SamplerError('no')" and began - 1000 <= failed.prompt.started_at < began
    far.close()
    with pytest.raises(link.LinkLostError, match="closed"):
        near.receive()


def frame(text):
    return link.PROTOCOL + struct.pack("<IQ", 1, len(text)) + text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", "does not speak"),
        (link.PROTOCOL + struct.pack("<I", 1 << 31), "over the limit"),
        (link.PROTOCOL + struct.pack("<IQ", 1, 1 << 60), "over the limit"),
        (frame(b'{"SetWeights": [1, 2]}'), "cannot be read"),
        (frame(b'{"array": [0, "object", [1]]}'), "cannot be read"),
        (frame(b"[" * 20000), "cannot be read"),
        (link.PROTOCOL, "silent"),
    ],
    ids=range(7),
)
def test_anything_else_loses_the_link(ends, data, cause, monkeypatch):
    monkeypatch.setattr(link, "SILENT_SECONDS", 1)
    ends[1].sendall(data)
    with pytest.raises(link.LinkLostError, match=cause):
        ends[0].receive()


def test_damaged_frames_are_read_or_lose_the_link(ends):
    near, raw = ends
    text, _ = codec.encode(m.Submit(Request(1, (5, 6), mixed_requests(5, seed=0)[1][4], 9, frozenset({2}), "s")))
    raw.sendall(link.PROTOCOL)
    rng, lost = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(text)
        damaged[rng.randrange(len(text))] = rng.choice(b'{}[]",:0-nx')
        raw.sendall(frame(damaged)[len(link.PROTOCOL) :])
        try:
            near.receive()
        except link.LinkLostError:
            lost += 1
    assert 100 < lost < 500
