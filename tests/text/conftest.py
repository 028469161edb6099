import base64
import io
import json

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import snapshot_download

from jetstream_pt.text import load_tokenizer

CORPUS = ["the quick brown fox jumps over the lazy dog", "Hello world, hello there", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    """One tokenizer of each format and decoder, by name."""
    smol = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    t5 = snapshot_download("google-t5/t5-small", allow_patterns=["spiece.model", "tokenizer.json"])
    folder = tmp_path_factory.mktemp("tokenizers")

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=pieces,
        vocab_size=330,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "llama2.model").write_bytes(pieces.getvalue())

    ranks = [bytes([byte]) for byte in range(256)] + [b"he", b"ll", b"llo", b" w", b"\xf0\x9f", b"\n\n"]
    (folder / "llama3.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(p), r) for r, p in enumerate(ranks)))

    # Llama 2's vocabulary as tokenizer.json lays it out, with a truncation rule that must be ignored.
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = tokenizers.models.BPE({w: i for i, w in enumerate(words)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    fast, decoders, normalizers = tokenizers.Tokenizer(model), tokenizers.decoders, tokenizers.normalizers
    fast.add_special_tokens(words[:3])
    fast.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    fast.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    fast.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    fast.enable_truncation(8)
    (folder / "fast").mkdir()
    fast.save(str(folder / "fast/tokenizer.json"))
    (folder / "fast/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))

    return {
        "byte_level": smol,
        "byte_fallback": folder / "fast",
        "metaspace": f"{t5}/tokenizer.json",
        "t5": f"{t5}/spiece.model",
        "sentencepiece": folder / "llama2.model",
        "tiktoken": folder / "llama3.model",
    }


@pytest.fixture(scope="session")
def loaded(paths):
    return {name: load_tokenizer(path) for name, path in paths.items()}


@pytest.fixture(params=["byte_level", "byte_fallback", "sentencepiece", "tiktoken"])
def tokenizer(request, loaded):
    """Each tokenizer that can spell any text."""
    return loaded[request.param]
