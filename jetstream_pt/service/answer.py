"""Turns one job's token events into the text and deltas that its client sees."""

from collections.abc import Callable

from jetstream_pt.request import Delta, PromptReport, TokenEvent
from jetstream_pt.service.jobs import Job
from jetstream_pt.text import TextStream, Tokenizer

Sink = Callable[[Delta], None]


class Answer:
    def __init__(self, job: Job, tokenizer: Tokenizer | None, sink: Sink) -> None:
        self.job = job
        self.sink = sink
        self._texts = [
            TextStream(tokenizer, job.prompt_ids, job.params.stop) if tokenizer else None for _ in job.requests
        ]
        self._counts = [0] * len(job.requests)
        self._report: PromptReport | None = None

    def delta(self, sample: int, event: TokenEvent) -> Delta:
        """A stop string ends a sample here, before the engine knows of it."""
        # The first sample is prefilled first and alone scores the prompt; the others reuse its pages and its report.
        self._report = self._report or event.prompt
        report = event.prompt and self._report
        token, finish_reason = event.token_id, event.finish_reason
        if token is not None and self.job.params.max_tokens == 0:
            return Delta(sample, None, "", "length", prompt=report)
        text, stream = "", self._texts[sample]
        if stream is not None:
            if token is not None and finish_reason != "stop":
                self._counts[sample] += 1
                text = stream.push(token, can_stop=self._counts[sample] >= self.job.params.min_tokens)
            if stream.stopped:
                finish_reason = "stop"
            elif finish_reason:
                text += stream.flush()
        return Delta(sample, token, text, finish_reason, event.logprob, report, event.error)
