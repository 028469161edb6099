"""Installs the project as a user would, outside the checkout, and has it answer a prompt on the tuned kernels.

    python tests/install_check.py [--python PYTHON] [wheel] [git]

`wheel` goes by way of the sdist. Both take what is committed, and the newest dependencies that PYTHON can have.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask(url, question):
    body = json.dumps({"messages": [{"role": "user", "content": question}], "max_tokens": 20, "temperature": 0})
    request = urllib.request.Request(f"{url}/v1/chat/completions", body.encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def check(source, python, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done

    run(python, "-m", "venv", "venv")
    pip = folder / "venv/bin/pip"
    if source == "git":
        run(pip, "install", f"git+{ROOT.as_uri()}")
    else:
        run("git", "clone", ROOT, "clone")
        run(pip, "install", "build")
        run(folder / "venv/bin/python", "-m", "build", "--outdir=dist", "clone")
        run(pip, "install", *folder.glob("dist/*.whl"))

    versions = dict(line.lower().split("==") for line in run(pip, "list", "--format=freeze").stdout.split())
    assert not {"torch", "ray", "transformers"} & set(versions), versions
    command = [folder / "venv/bin/jpt", "serve", f"--model_id={MODEL}", "--port=0", "--http_port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as server:
        try:
            url = next((line.split()[1] for line in server.stdout if line.split()[0] == "HTTP"), None)
            answer = ask(url, "What is the capital of France?") if url else ""
        finally:
            server.terminate()
            log = server.communicate()[1]
    assert "Paris" in answer and "with the cpu kernels" in log and server.returncode == 0, answer + log
    print(f"{source} on {run(python, '--version').stdout.strip()} with jax {versions['jax']}: ok", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("sources", nargs="*", metavar="wheel|git")
    options = parser.parse_args()
    if set(options.sources) - {"wheel", "git"}:
        parser.error("the sources are wheel and git")
    for source in options.sources or ["wheel", "git"]:
        with tempfile.TemporaryDirectory() as folder:
            check(source, options.python, Path(folder))
