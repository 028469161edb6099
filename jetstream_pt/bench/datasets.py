"""The prompts of a benchmark: made up from a seed, or drawn from a file."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jetstream_pt.bench.conversations import read_pairs
from jetstream_pt.bench.settings import MAX_PROMPTS, DatasetConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.text import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

# Ids that every vocabulary has, past its control tokens. Which are used does not change a dense model's speed.
PLAIN_IDS = range(32, 256)
MAX_SYNTHETIC_TOKENS = 1 << 28
_SHORTEST_REFERENCE = 4


@dataclass(frozen=True)
class Prompt:
    """One request. `content` is what is sent: text, or ids without BOS."""

    content: str | tuple[int, ...]
    max_tokens: int
    length: int | None = None  # In tokens, where the client knows it.
    text: str = ""
    reference: str = ""
    index: int = 0  # Its place in the dataset.

    def disguised(self, mark: int) -> "Prompt":
        """The same work under another beginning, so that a prefix cache that saw the original cannot answer it."""
        if isinstance(self.content, str):
            return replace(self, content=f"{mark} {self.content}")
        first = self.content[0]
        # Ids move up or down, whichever stays inside every vocabulary.
        return replace(self, content=(first + mark if first < 128 else first - mark, *self.content[1:]))


def find_tokenizer(config: DatasetConfig) -> Tokenizer | None:
    name = config.tokenizer
    if name == "test":
        return None
    is_hub_id = name.count("/") == 1 and not name.startswith(("/", ".", "~")) and not name.endswith((".model", ".json"))
    if config.use_hf_tokenizer or (is_hub_id and not Path(name).exists()):
        from huggingface_hub import snapshot_download

        files = ["tokenizer*", "spiece.model", "special_tokens_map.json", "chat_template.*"]
        try:
            name = snapshot_download(name, allow_patterns=files, token=config.hf_access_token or None)
        except (OSError, ValueError) as error:
            raise ConfigError(f"--tokenizer={name} is no path, and the hub did not give it: {error}") from error
    return load_tokenizer(name)


def load_prompts(config: DatasetConfig, tokenizer: Tokenizer | None) -> list[Prompt]:
    rng = random.Random(config.seed)
    if config.dataset == "test":
        prompts = [
            _from_text(config, tokenizer, f"Prompt {index}", rng.randint(1, 10), index)
            for index in range(config.total_mock_requests)
        ]
    elif config.dataset_path:
        assert tokenizer is not None
        prompts = _from_file(config, tokenizer, rng)
    else:
        prompts = list(_synthetic(config, rng))
    return [replace(prompt, max_tokens=config.max_output_length or prompt.max_tokens) for prompt in prompts]


def _from_text(config: DatasetConfig, tokenizer: Tokenizer | None, text: str, max_tokens: int, index: int) -> Prompt:
    if tokenizer is None:
        return Prompt(text, max_tokens, text=text, index=index)
    if config.use_chat_template:
        ids = tokenizer.encode_chat([{"role": "user", "content": text}])
        ids = ids[1:] if ids[:1] == tokenizer.with_bos([]) else ids  # A JetStream server adds it.
        text = tokenizer.decode(ids, skip_special=False)
    else:
        ids = tokenizer.encode(text, add_bos=False)
    return Prompt(text if config.send_text else tuple(ids), max_tokens, len(ids), text, index=index)


def _from_file(config: DatasetConfig, tokenizer: Tokenizer, rng: random.Random) -> list[Prompt]:
    pairs = [pair for pair in read_pairs(config.dataset_path) if config.conversation_starter in (pair.starter, "both")]
    rng.shuffle(pairs)
    wanted = config.num_prompts if config.num_prompts > 0 else MAX_PROMPTS
    prompts = []
    for pair in pairs:
        answer_length = len(tokenizer.encode(pair.answer, add_bos=False))
        prompt = _from_text(config, tokenizer, pair.prompt, answer_length, pair.place)
        longest = min(config.max_input_length, config.max_target_length - answer_length)
        if answer_length >= _SHORTEST_REFERENCE and config.min_input_length <= (prompt.length or 0) <= longest:
            prompts.append(replace(prompt, reference=pair.answer))
            if len(prompts) == wanted:
                break
    if not prompts:
        raise ConfigError(
            f"{config.dataset_path} has {len(pairs)} exchanges begun by {config.conversation_starter}, "
            f"and none has a prompt of {config.min_input_length} to {config.max_input_length} tokens, an answer of "
            f"at least {_SHORTEST_REFERENCE} and at most {config.max_target_length} in all"
        )
    if len(prompts) < config.num_prompts:
        logger.warning("only %d of the %d prompts asked for are in %s", len(prompts), wanted, config.dataset_path)
    return prompts


def _synthetic(config: DatasetConfig, rng: random.Random) -> Iterator[Prompt]:
    """Log-normal lengths, like chat traffic: most requests are short and a few are many times longer."""

    def draw(median: int, low: int, high: int) -> int:
        return max(low, min(high, round(median * rng.lognormvariate(0, config.length_sigma))))

    shared = config.prefix_cache_test_common_len if config.dataset == "prefix_cache_test" else 0
    longest = min(config.max_input_length, config.max_target_length - 1)
    if shared >= longest:
        raise ConfigError(f"--prefix_cache_test_common_len={shared} must be below the longest prompt, {longest}")
    shortest = max(config.min_input_length, shared + 1)
    lengths = [draw(config.median_input_length, shortest, longest) for _ in range(config.num_prompts)]
    if sum(lengths) > MAX_SYNTHETIC_TOKENS:
        raise ConfigError(f"these prompts would hold {sum(lengths)} tokens; the limit is {MAX_SYNTHETIC_TOKENS}")
    prefix = rng.choices(PLAIN_IDS, k=shared)
    for index, length in enumerate(lengths):
        answer_length = draw(config.median_output_length, 1, config.max_target_length - length)
        yield Prompt((*prefix, *rng.choices(PLAIN_IDS, k=length - shared)), answer_length, length, index=index)
