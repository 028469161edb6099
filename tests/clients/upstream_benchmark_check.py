"""Runs JetStream's own benchmark_serving.py, unchanged, against a real server: `make test-jetstream-benchmark`.

The argument is the Python of an environment that holds deps/jetstream-benchmark.txt.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import sentencepiece
from huggingface_hub import hf_hub_download

from jetstream_pt.serving.proto import jetstream_pb2_grpc
from tests.serving.support import grpc_address, ids_of, request, server_process, text_of

REQUESTS = 24
PAIRS = [
    (f"Tell me {count} things about the sea, and why they matter.", "It is wide, salty and deep. " * (1 + count % 3))
    for count in range(REQUESTS)
]


def run_upstream(python, port, tokenizer, folder):
    """What the client saved: its metrics, and its record of each request."""
    # Their packages are named jetstream and benchmarks, so this checkout must stay off their path.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"HF_HUB_OFFLINE": "1"}
    options = {"cwd": folder, "env": environment, "check": True, "stdout": subprocess.PIPE, "text": True}
    packages = subprocess.run([python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"], **options)
    turns = [[{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}] for prompt, answer in PAIRS]
    (folder / "sharegpt.json").write_text(json.dumps([{"conversations": each} for each in turns]))
    flags = ["--server=127.0.0.1", f"--port={port}", f"--tokenizer={tokenizer}", "--disable-tqdm", "--warmup-first=1"]
    flags += ["--dataset=sharegpt", "--dataset-path=sharegpt.json", f"--num-prompts={REQUESTS}"]
    flags += ["--save-result", "--additional-metadata-metrics-to-save={}"]
    flags += ["--save-request-outputs", "--request-outputs-file-path=outputs.json"]
    subprocess.run([python, Path(packages.stdout.strip(), "benchmarks/benchmark_serving.py"), *flags], **options)
    (result,) = folder.glob("JetStream-*.json")
    return json.loads(result.read_text())["metrics"], json.loads((folder / "outputs.json").read_text())


def check(address, pieces, metrics, outputs):
    """The client got by ids what a request of our own gets by text."""
    assert metrics["completed"] == len(outputs) == REQUESTS
    total = 0
    with grpc.insecure_channel(address) as channel:
        stub = jetstream_pb2_grpc.OrchestratorStub(channel)
        for output in outputs:
            responses = list(stub.Decode(request(output["prompt"], len(pieces.encode(output["original_output"])))))
            ids = ids_of(responses)
            assert output["generated_text"] == pieces.decode(ids)
            assert text_of(responses) == "".join(map(pieces.id_to_piece, ids)).replace("▁", " ")
            total += len(ids)
    assert metrics["total_output_tokens"] == total == sum(len(pieces.encode(answer)) for _, answer in PAIRS)


def main(python):
    tokenizer = hf_hub_download("google-t5/t5-small", "spiece.model")
    flags = ["--model_name=llama-2", "--size=tiny", f"--tokenizer_path={tokenizer}"]
    with tempfile.TemporaryDirectory() as folder, server_process("", Path(folder, "log"), *flags) as (_, banner):
        address = grpc_address(banner)
        metrics, outputs = run_upstream(os.path.abspath(python), address.rpartition(":")[2], tokenizer, Path(folder))
        check(address, sentencepiece.SentencePieceProcessor(model_file=tokenizer), metrics, outputs)
    print(f"JetStream's benchmark completed {REQUESTS} requests, and got all {metrics['total_output_tokens']} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
