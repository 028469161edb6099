"""Compiles a large grammar in a process of its own first.

llguidance follows references by recursion, and some of its passes take quadratic time. In the server a stack overflow
would end every request, and a slow compile could not be stopped. This file is also that process's whole program.
"""

import resource
import signal
import subprocess
import sys
import threading

import llguidance

MAX_COMPILE_SECONDS = 2  # Of CPU time, so that a busy machine refuses nothing more than an idle one.
_STACK_BYTES = 4 << 20  # Half of what the server's threads have.
_ALWAYS_SAFE_CHARS = 2048  # Too short to be deep or slow, which spares most requests the start of a process.


def try_compiling(grammar: str) -> None:
    """Raises ValueError if compiling the grammar would take too much time or stack. Other faults are not its job."""
    if len(grammar) <= _ALWAYS_SAFE_CHARS:
        return
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it takes more than {MAX_COMPILE_SECONDS} seconds to compile")
    if trial.returncode < 0:
        raise ValueError("its rules or references nest too deeply")
    if trial.returncode:
        raise RuntimeError(f"a grammar could not be tried: {trial.stderr.decode(errors='replace')[-500:]}")


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_COMPILE_SECONDS, MAX_COMPILE_SECONDS))
    threading.stack_size(_STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    threading.Thread(target=_compile, args=(grammar,)).start()


def _compile(grammar: str) -> None:
    bytewise = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if bytewise.is_error():  # It may only have stopped early, at a special token of the real vocabulary.
        llguidance.LLMatcher.validate_grammar(grammar)
    bytewise.compute_bitmask()


if __name__ == "__main__":
    _main()
