"""Drives a real server with grpcurl, which learns the protocol by reflection alone: `make test-grpcurl`."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.serving.support import ROOT, grpc_address, server_process
from tests.tiny import save_tiny_model

DECODE = "jetstream_proto.Orchestrator/Decode"


def find_grpcurl():
    own = ROOT / "build/grpcurl"
    if found := shutil.which("grpcurl") or shutil.which("grpcurl", path=own / "bin"):
        return found
    if not shutil.which("micromamba"):
        sys.exit("grpcurl is not on PATH: install it, or install micromamba so that this script can")
    subprocess.run(["micromamba", "create", "-qy", "-p", own, "-c", "conda-forge", "grpcurl"], check=True)
    return own / "bin/grpcurl"


def messages(output):
    """grpcurl prints indented JSON objects back to back."""
    return json.loads("[" + output.replace("}\n{", "},{") + "]")


def check(program, address):
    def grpcurl(*arguments, body=None, key="sesame"):
        options = ["-plaintext", "-H", f"authorization: Bearer {key}", *(["-d", json.dumps(body)] if body else [])]
        done = subprocess.run([program, *options, address, *arguments], capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    assert "jetstream_proto.Orchestrator" in grpcurl("list").split()
    assert "sampling_params = 100" in grpcurl("describe", "jetstream_proto.DecodeRequest")
    assert messages(grpcurl("grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]
    assert messages(grpcurl("jetstream_proto.Orchestrator/HealthCheck")) == [{"is_live": True}]

    body = {"text_content": {"text": "Hello"}, "max_tokens": 32, "sampling_params": {"choice": ["ďábel 🔥"]}}
    responses = messages(grpcurl(DECODE, body=body))
    samples = [response["stream_content"]["samples"][0] for response in responses]
    assert "".join(sample.get("text", "") for sample in samples) == "ďábel 🔥"
    assert samples[-1]["finish_reason"] == "FINISH_REASON_STOP"
    assert responses[-1]["usage"]["completion_tokens"] == sum(len(sample["token_ids"]) for sample in samples)

    assert "InvalidArgument" in grpcurl(DECODE, body={"max_tokens": 1})
    assert "Unauthenticated" in grpcurl(DECODE, body=body, key="wrong")


def main():
    program = find_grpcurl()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder, "model"))
        with server_process(model, Path(folder, "log"), "--api_key=sesame") as (_, banner):
            check(program, grpc_address(banner))
    print("grpcurl: reflection, health, streaming, errors and the API key all work")


if __name__ == "__main__":
    main()
