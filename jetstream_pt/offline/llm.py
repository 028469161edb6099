"""The engine as a Python object."""

import itertools
import os
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import InvalidRequestError, JetstreamError
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Delta, FinishReason, TokenLogprob
from jetstream_pt.service import Job, Service

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


@dataclass
class Result:
    """One sample of one prompt."""

    prompt_token_ids: Sequence[int] = field(repr=False)
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # A stop token is included here, and not in the text.
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: Sequence[TokenLogprob | None] | None = None
    cached_tokens: int = 0
    weight_version: int = 0
    error: JetstreamError | None = None  # Why the finish reason is "error".

    @classmethod
    def empty(cls, job: Job) -> list[Self]:
        return [cls(job.prompt_ids, logprobs=None if job.params.logprobs is None else []) for _ in job.requests]

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.finish_reason, self.error = delta.finish_reason, delta.error
        if delta.token_id is not None:
            self.token_ids.append(delta.token_id)
        if self.logprobs is not None and delta.logprob is not None:
            self.logprobs.append(delta.logprob)
        if delta.prompt is not None:
            self.cached_tokens, _, self.weight_version, self.prompt_logprobs = delta.prompt


class LLM:
    """`LLM(model_id, **flags)` takes the server's flags as keywords, and runs the server's engine. Thread-safe."""

    def __init__(
        self, model_id: str | os.PathLike[str] = "", *, devices: list[Any] | None = None, **flags: Any
    ) -> None:
        """`devices` are the JAX devices to use; the default is all of them."""
        self.service = Service(EngineConfig.from_flags({"model_id": model_id, **flags}), devices)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Results in the order of the prompts, each prompt's `n` samples together.

        Every prompt is checked before any runs. A sampler that fails spoils only its own result, which says so.
        """
        batch = _listed(prompts)
        if batch and all(hasattr(item, "__index__") and not getattr(item, "ndim", 0) for item in batch):
            batch = [batch]  # One prompt, as token ids.
        return self._run(self._prepare(batch, params, add_bos=True))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **template_arguments: Any,
    ) -> list[Result]:
        """Like `generate`, for lists of messages, through the model's chat template."""
        tokenizer = self.service.tokenizer
        if tokenizer is None:
            raise InvalidRequestError("chat needs a tokenizer, and this model has none: set tokenizer_path", "messages")
        batch = _listed(conversations)
        if batch and isinstance(batch[0], Mapping):
            batch = [batch]
        prompts = [tokenizer.encode_chat(messages, **template_arguments) for messages in batch]
        return self._run(self._prepare(prompts, params, add_bos=False))

    def close(self) -> None:
        self.service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, prompts: list[Any], params: SamplingParams | Sequence[SamplingParams] | None, *, add_bos: bool
    ) -> list[Job]:
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequestError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams", "params")
        jobs = []
        for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
            if not isinstance(one, SamplingParams):
                raise InvalidRequestError(f"params must be SamplingParams, not {type(one).__name__}", "params")
            try:
                jobs.append(self.service.prepare(prompt, one, add_bos=add_bos))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}", error.field) from None
        return jobs

    def _run(self, jobs: list[Job]) -> list[Result]:
        results = dict(run_jobs(self.service, jobs))
        return list(itertools.chain.from_iterable(results[job] for job in jobs))


def _listed(items: Any) -> list[Any]:
    """Whatever is not a series of items counts as one, to be checked as such."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping) else [items]


def run_jobs(service: Service, jobs: Iterable[Job]) -> Iterator[tuple[Job, list[Result]]]:
    """Yields each job as it finishes. It draws on `jobs` only to keep the engine full, and cancels what it abandons."""
    window = min(service.config.max_queued_requests, max(4 * service.slots, 256))
    finished: queue.SimpleQueue[Job] = queue.SimpleQueue()
    results: dict[Job, list[Result]] = {}
    sequences = 0

    def submit(job: Job) -> None:
        samples = results[job] = Result.empty(job)

        def sink(delta: Delta) -> None:
            samples[delta.sample].add(delta)
            if delta.finish_reason and all(sample.finish_reason for sample in samples):
                finished.put(job)

        service.submit(job, sink)

    def take() -> tuple[Job, list[Result]]:
        nonlocal sequences
        job = finished.get()
        if service.failure:
            raise service.failure
        sequences -= len(job.requests)
        return job, results.pop(job)

    try:
        for job in jobs:
            while results and (sequences + len(job.requests) > window or not finished.empty()):
                yield take()
            submit(job)
            sequences += len(job.requests)
        while results:
            yield take()
    finally:
        for job in results:
            service.cancel(job)
