"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.request import Delta, TokenLogprob
from jetstream_pt.serving.http.exchange import Order
from jetstream_pt.serving.http.logprobs import Spelling, finite
from jetstream_pt.serving.http.options import Option, constraint, sampling_params
from jetstream_pt.serving.http.reply import Choice, Reply
from jetstream_pt.serving.http.schemas import MAX_CHOICES, CompletionRequest
from jetstream_pt.serving.orchestrator import Orchestrator

DEFAULT_MAX_TOKENS = 16  # OpenAI's.


def complete(orchestrator: Orchestrator, spelling: Spelling, request: CompletionRequest) -> Reply:
    given: Any = request.prompt
    prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    scores_prompt = request.echo and request.logprobs is not None
    if scores_prompt and request.prompt_logprobs not in (None, request.logprobs):
        raise InvalidRequestError("with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
    params, wire_names = sampling_params(
        request,
        Option("max_tokens", DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens, "max_tokens"),
        Option("logprobs", request.logprobs, "logprobs"),
        Option("prompt_logprobs", request.logprobs, "logprobs") if scores_prompt else None,
        constraint(request),
    )
    if request.best_of not in (None, params.n):
        raise InvalidRequestError(f"best_of is supported only when it equals n ({params.n})", "best_of")
    if len(prompts) * params.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts times n={params.n} is over the limit of {MAX_CHOICES} choices"
        raise InvalidRequestError(message, "prompt")
    if request.echo or request.logprobs is not None or request.prompt_logprobs is not None:
        spelling.require_tokenizer()  # Now, rather than in the middle of a stream.
    # Evaluation harnesses count on ids being scored exactly as sent.
    add_bos = isinstance(prompts[0], str) if request.add_special_tokens is None else request.add_special_tokens

    def make_choice(index: int, prompt_ids: Sequence[int]) -> Choice:
        return _TextChoice(index, request, spelling, prompts[index // params.n], prompt_ids)

    order = Order(prompts, params, add_bos, wire_names=wire_names)
    return Reply(orchestrator, order, request, make_choice, chat=False)


class _TextChoice(Choice):
    def __init__(
        self,
        index: int,
        request: CompletionRequest,
        spelling: Spelling,
        prompt: str | Sequence[int],
        prompt_ids: Sequence[int],
    ) -> None:
        super().__init__()
        self._index, self._request, self._spelling = index, request, spelling
        self._prompt, self._prompt_ids = prompt, prompt_ids
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._scored: list[tuple[int, TokenLogprob | None, int]] = []  # Token id, its scores, its offset in the text.
        self._offset = 0
        self._once: dict[str, Any] = {}
        self._finish_reason: str | None = None

    def feed(self, delta: Delta) -> None:
        if delta.prompt is not None:
            self._begin(delta.prompt.logprobs or ())
        self._text.append(delta.text)
        if self._request.return_token_ids and delta.token_id is not None:
            self._token_ids.append(delta.token_id)
        if delta.logprob is not None:
            self._scored.append((delta.logprob.token_id, delta.logprob, self._offset))
            self._offset += self._spelling.width(delta.logprob.token_id)
        self._finish_reason = delta.finish_reason

    def take(self, streamed: bool) -> dict[str, Any] | None:
        text = "".join(self._text)
        if not (text or self._finish_reason or self._scored or self._token_ids or self._once):
            return None
        logprobs = None if self._request.logprobs is None else self._logprobs()
        choice = {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": self._finish_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = self._token_ids
        choice.update(self._once)
        self._text, self._token_ids, self._scored, self._once = [], [], [], {}
        return choice

    def _begin(self, prompt_logprobs: Sequence[TokenLogprob | None]) -> None:
        request, spelling = self._request, self._spelling
        if request.return_token_ids:
            self._once["prompt_token_ids"] = self._prompt_ids
        if request.prompt_logprobs is not None:
            self._once["prompt_logprobs"] = spelling.for_prompt(prompt_logprobs)
        if not request.echo:
            return
        text = self._prompt if isinstance(self._prompt, str) else spelling.require_tokenizer().decode(self._prompt)
        self._text.append(text)
        if request.logprobs is not None:
            for token_id, scored in zip(self._prompt_ids, prompt_logprobs, strict=True):
                self._scored.append((token_id, scored, self._offset))
                # A special token is in the text only if it was typed, and SentencePiece adds a leading space.
                label = spelling.label(token_id)
                found = next((s for s in (label, label.removeprefix(" ")) if text.startswith(s, self._offset)), None)
                self._offset += spelling.width(token_id) if found is None else len(found)
        self._offset = len(text)

    def _logprobs(self) -> dict[str, Any]:
        spelling, rows = self._spelling, self._scored
        return {
            "tokens": [spelling.label(token_id) for token_id, _, _ in rows],
            "token_logprobs": [None if scored is None else finite(scored.logprob) for _, scored, _ in rows],
            "top_logprobs": [None if scored is None else spelling.for_completion(scored) for _, scored, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }
