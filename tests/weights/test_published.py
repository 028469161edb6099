"""A checkpoint in a published format gives the logits of the same weights widened beforehand."""

import json
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jetstream_pt import Rollouts, SamplingParams, weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.sizes import derive_sizes
from jetstream_pt.errors import ConfigError
from jetstream_pt.weights.convert import convert
from jetstream_pt.weights.formats import unfuse
from jetstream_pt.weights.reading import read_tensors
from tests.engine.test_adapters import check_scores, save_adapters
from tests.forward import TOKENS, assert_same_weights, load, logits_of
from tests.support import start_llm
from tests.tiny import reference_logits, save_tiny_model
from tests.weights.packers import AWQ, FP8, GPTQ, MXFP4, ORDERED, describe, quantize_folder, scheme

ATOL = 3e-3  # The tuned kernels give integer weights 16-bit activations.
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
INT4 = scheme("pack-quantized", 4, group_size=32)
MIXED = INT4 | {"format": "mixed-precision"}
MIXED["config_groups"] = {
    "attention": scheme("", 8, "float")["config_groups"]["group_0"] | {"targets": ["re:.*self_attn"]},
    "down": scheme("", 8, group_size=64)["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]},
    "rest": INT4["config_groups"]["group_0"],
}
MIXED["config_groups"] = {name: each | {"format": "pack-quantized"} for name, each in MIXED["config_groups"].items()}
FORMATS = {
    "fp8-blocks": FP8,
    "fp8-ragged-ue8m0": FP8 | {"weight_block_size": [48, 96], "scale_fmt": "ue8m0"},
    "fp8-per-tensor": PER_TENSOR,
    "awq": AWQ,
    "awq-per-channel": AWQ | {"group_size": -1},
    "gptq": GPTQ,
    "gptq-ordered": ORDERED,
    "gptq-ordered-ragged": ORDERED | {"group_size": 96},
    "gptq-8-bits": ORDERED | {"bits": 8},
    "gptq-v2": GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq-per-channel": GPTQ | {"group_size": -1, "desc_act": True},
    "gptq-dynamic": GPTQ | {"dynamic": {r"+:.*\.1\..*": {"bits": 8, "group_size": 64}}},
    "ct-fp8": scheme("float-quantized", 8, "float"),
    "ct-fp8-blocks": scheme("float-quantized", 8, "float", block_structure=[48, 32]),
    "ct-int8": scheme("int-quantized", 8),
    "ct-int8-asymmetric": scheme("naive-quantized", 8, symmetric=False),
    "ct-int8-packed": scheme("pack-quantized", 8),
    "ct-int4": INT4,
    "ct-int4-asymmetric": scheme("pack-quantized", 4, symmetric=False, group_size=32),
    "ct-int4-ordered": scheme("pack-quantized", 4, group_size=32, actorder="group"),
    "ct-mxfp4": scheme("mxfp4-pack-quantized", 4, "float", group_size=32),
    "ct-mixed": MIXED,
}
Q = "model.layers.0.self_attn.q_proj"


def published(folder, settings, family="llama", floats="$^", also="$^", **sizes):
    folder = save_tiny_model(folder / "model", family, **sizes)
    return folder, Path(quantize_folder(folder, settings, floats, also))


def opened(folder, **flags):
    return weights.open_model(EngineConfig(model_id=str(folder), **flags))


def change(folder, changes):
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: value(tensors[name]) if callable(value) else value for name, value in changes.items()}
    save_file(
        {name: each.contiguous() for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )


def floats_among(model):
    """The roles of the layers' matrices that are held in floating point."""
    matrices = ((role, each) for stack in model.stacks for role, each in stack.items() if hasattr(each, "spec"))
    return {role for role, matrix in matrices if not matrix.spec.quantization}


@pytest.mark.parametrize("name", FORMATS)
def test_every_layout_is_read_exactly_and_foreseen_by_its_settings(tmp_path, name, caplog):
    folder, wide = published(tmp_path, FORMATS[name])
    source = opened(folder)
    assert weights.settled(source) is source
    assert all(each for (_, layer), each in source.formats.items() if layer is not None)
    tensors = read_tensors(source)[0]
    for key, expected in load_file(wide / "model.safetensors").items():
        np.testing.assert_array_equal(tensors.pop(key.removeprefix("model.")).read(), expected.numpy())
    assert not tensors and "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("family", "settings", "devices", "options"),
    [
        ("gpt_oss", MXFP4, 4, {"floats": "self_attn"}),
        pytest.param("llama", ORDERED, 4, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", PER_TENSOR, 1, {}),
                ("llama", MIXED, 1, {}),
                ("llama", ORDERED | {"lm_head": True}, 1, {"also": "lm_head"}),
                ("phi3", AWQ, 4, {}),  # Fused tensors.
                ("phi3", FP8, 1, {}),  # Blocks straddle q, k and v.
                # Heads of padding, which blocks survive, and which they do not.
                ("qwen2", AWQ, 4, {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32}),
                ("qwen2", AWQ, 4, {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}),
                ("qwen2", FP8, 4, {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}),
                ("mixtral", ORDERED, 4, {}),
                ("qwen3_moe", AWQ, 4, {}),
                ("granitemoe", FP8, 1, {}),  # All experts in one tensor, gate and up together.
                ("deepseek_v3", FP8, 4, {}),
                ("qwen3_next", FP8, 1, {}),
            ]
        ),
    ],
)
def test_logits_are_those_of_the_widened_weights(tmp_path, family, settings, devices, options, caplog):
    folder, wide = published(tmp_path, settings, family, **options)
    np.testing.assert_allclose(logits_of(folder, devices, chunk=24), reference_logits(wide, TOKENS), atol=ATOL)
    _, target, model = load(folder, devices)
    always = {"router", "shared_router", "k_up", "v_up", "delta_step", "delta_strength"}
    assert floats_among(model) - always == (set("qkvo") if family == "gpt_oss" else set())
    abstract = weights.abstract_model(opened(folder), EngineConfig(model_id="any", bf16_enable=False), target)
    assert [leaf.shape for leaf in jax.tree.leaves(abstract)] == [leaf.shape for leaf in jax.tree.leaves(model)]
    assert "no use for" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_applies_to_each_request_but_is_not_merged(tmp_path):
    folder, wide = published(tmp_path, ORDERED)
    modules, logits = save_adapters(wide, tmp_path, {"all": {"target_modules": "all-linear"}})
    with start_llm(folder, devices=4, lora_modules=modules, token_buckets="32") as llm:
        check_scores(llm, logits, ATOL)
    with pytest.raises(ConfigError, match="would be rounded twice; use the unquantized base, or --lora_modules"):
        load(folder, checkpoint_path=str(tmp_path / "all"))


@pytest.mark.slow
def test_an_update_takes_packed_tensors_and_gives_their_tokens(tmp_path):
    folder, wide = published(tmp_path, ORDERED)
    # The other version of the layout has tensors of the same shapes, which only its config.json tells apart.
    other = save_tiny_model(tmp_path / "other")
    other_wide = quantize_folder(other, ORDERED | {"checkpoint_format": "gptq_v2"}, seed=1)
    flags = {"bf16_enable": False, "batch_size": 1, "token_buckets": "8", "max_cache_length": 64}
    with Rollouts(folder, devices=jax.devices()[:1], **flags) as pool:
        with pytest.raises(ConfigError, match=r"holds .* as float32, but the model holds it as int4 in blocks of 32"):
            pool.update_weights(load_file(wide / "model.safetensors"))
        for update, real in ((other, other_wide), (load_file(folder / "model.safetensors"), wide)):
            pool.update_weights(update)
            (rollout,) = pool.generate([TOKENS[:6]], SamplingParams(max_tokens=24, temperature=0, ignore_eos=True))
            np.testing.assert_array_equal(rollout.token_ids, reference_logits(real, rollout.sequence)[5:-1].argmax(1))


def test_experts_that_are_stored_transposed_stay_small(tmp_path):
    settings = FP8 | {"weight_block_size": [32, 96]}
    folder, wide = published(tmp_path, settings, "gpt_oss", floats="self_attn", intermediate_size=96)
    source = opened(folder)
    ours, theirs = (unfuse(read_tensors(opened(each))[0], source.config)[0] for each in (folder, wide))
    for name in (f"layers.1.mlp.experts.{role}.weight" for role in ("gate", "up", "down")):
        assert ours[name].dtype == "FP8 in blocks of 32"
        np.testing.assert_array_equal(ours[name].read(), theirs[name].read())


@pytest.mark.slow
def test_llama_4s_experts_are_stored_apart_when_they_are_quantized(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "llama4_text")
    expected, changes = reference_logits(folder, TOKENS), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, kind = name.rpartition(".")
        if module.endswith(".experts"):
            roles, changes[name] = kind.split("_")[:-1], None
            for role, experts in zip(roles, tensor.chunk(len(roles), -1), strict=True):
                changes |= {f"{module}.{n}.{role}_proj.weight": each.T.clone() for n, each in enumerate(experts)}
    change(folder, changes)
    np.testing.assert_allclose(logits_of(folder, chunk=24), expected, atol=ATOL)
    wide = quantize_folder(folder, FORMATS["ct-fp8"])
    assert floats_among(load(folder)[2]) == {"router"}
    np.testing.assert_allclose(logits_of(folder, chunk=24), logits_of(wide, chunk=24), atol=ATOL)


def test_tensors_in_memory_load_as_their_files_do(tmp_path):
    folder, _ = published(tmp_path, FP8 | {"scale_fmt": "ue8m0"})
    assert_same_weights(load(folder, tensors=load_file(folder / "model.safetensors")), load(folder))


def test_the_first_checkpoints_of_compressed_tensors_load(tmp_path, caplog):
    """Their settings have another name, and they may hold zero points of zero, in the type of the values."""
    folder, _ = published(tmp_path, FORMATS["ct-fp8"])
    expected, config = load(folder), json.loads((folder / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    zeros = {f"{Q}.weight_zero_point": torch.zeros(64, 1), f"{Q}.input_zero_point": torch.zeros(1)}
    change(folder, {name: each.to(torch.float8_e4m3fn) for name, each in zeros.items()})
    assert_same_weights(load(folder), expected)
    assert "WARNING" not in caplog.text


def test_a_zero_point_of_zero_gives_back_what_it_borrowed(tmp_path):
    folder, _ = published(tmp_path, GPTQ | {"sym": False})
    change(folder, {f"{Q}.qzeros": torch.full((2, 8), 0x76543210 - 0x11111111, dtype=torch.int32)})
    (weight,) = read_tensors(opened(folder))[0]["layers.0.self_attn.q_proj.weight"].matrices()
    assert (weight.zeros[:8, 0] + 8).tolist() == list(range(8))


def test_the_settings_beside_the_weights_count(tmp_path):
    folder, wide = published(tmp_path, AWQ)
    assert_same_weights(load(wide, checkpoint_path=str(folder)), load(folder))
    assert_same_weights(load(folder, checkpoint_path=str(wide)), load(wide))


@pytest.mark.parametrize(
    ("settings", "floats"),
    [
        (AWQ | {"modules_to_not_convert": ["gate", "self_attn.o_proj"]}, {"o0", "o1"}),
        (FP8 | {"modules_to_not_convert": ["model.language_model.layers.1.mlp"]}, {"gate1", "up1", "down1"}),
        (FP8 | {"ignored_layers": [r"model\.layers\.\d\.mlp\.(up|down)_proj"]}, {"up0", "up1", "down0", "down1"}),
        (FP8 | {"modules_to_not_convert": ["*.1.mlp.up_proj", "*o_proj*"]}, {"up1", "o0", "o1"}),
        (GPTQ | {"dynamic": {r"-:.*\.0\.self_attn\.[qk]_proj": {}}}, {"q0", "k0"}),
        (GPTQ | {"modules_in_block_to_quantize": [[f"self_attn.{x}_proj" for x in "qkvo"], ["mlp.up_proj"]]},
         {"gate0", "gate1", "down0", "down1"}),
        (INT4 | {"ignore": ["lm_head", "model.layers.1.mlp.up_proj", "re:.*0.self_attn.v"]}, {"up1", "v0"}),
    ],
)  # fmt: skip
def test_lists_of_modules_tell_which_matrices_are_floats(llama, settings, floats):
    describe(llama, settings)
    found = {f"{role}{layer}" for (role, layer), each in opened(llama).formats.items() if each is None}
    assert found == floats | {"embeddingNone", "headNone"}


def test_the_tensors_overrule_a_list_that_is_wrong(tmp_path, caplog):
    folder, _ = published(tmp_path, FP8 | {"ignored_layers": ["up_proj"]}, floats="down_proj", also="embed_tokens")
    with caplog.at_level(logging.INFO):
        assert floats_among(load(folder)[2]) == {"down"}
    assert "Widening embed_tokens.weight" in caplog.text and "would also round activations" in caplog.text


def test_only_biases_of_zeros_go_unmentioned(tmp_path, caplog):
    folder, _ = published(tmp_path, GPTQ)
    change(folder, {f"{Q}.bias": torch.zeros(64), Q.replace("q_", "o_") + ".bias": torch.ones(64)})
    load(folder)
    assert "holds layers.0.self_attn.o_proj.bias, which" in caplog.text


def test_random_weights_have_the_published_format(llama):
    describe(llama, ORDERED)
    assert not floats_among(load(llama, internal_use_random_weights=True)[2])


def with_weights(**changes):
    group = INT4["config_groups"]["group_0"]
    return INT4 | {"config_groups": {"a": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with 'bitsandbytes' are not supported"),
        ({"load_in_4bit": True}, "quantized with 'bitsandbytes' are not supported"),
        (GPTQ | {"bits": 3}, "weights of 3 bits are not supported"),
        (GPTQ | {"group_size": 16}, "groups of 16 are not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin' is not supported"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "is not a regular expression"),
        (AWQ | {"version": "GEMV"}, "version 'gemv' is not supported"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2' is not supported"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must be two"),
        (FP8 | {"ignored_layers": [1]}, "ignored_layers must be a list of strings"),
        (INT4 | {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized' is not supported"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config: format 'sparse-24-bitmask'"),
        (INT4 | {"transform_config": {"config_groups": {"v": {}}}}, "transform_config is not supported"),
        (with_weights(num_bits=2), "weights of 2 bits"),
        (with_weights(type="float", group_size=64), "must be MXFP4"),
    ],
)
def test_other_schemes_are_refused_by_name(llama, settings, message):
    describe(llama, settings)
    with pytest.raises(ConfigError, match=message):
        opened(llama)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (AWQ, {f"{Q}.qzeros": None}, "lacks tensor layers.0.self_attn.q_proj.qzeros"),
        (AWQ, {f"{Q}.scales": lambda old: old[:1]}, r"scales has shape \[1, 64\], but .* needs \[2, 64\]"),
        (AWQ, {f"{Q}.scales": lambda old: old * torch.inf}, "scales holds NaN or infinity"),
        (GPTQ, {f"{Q}.qzeros": lambda old: old + 1}, "off the centre, though sym is true"),
        (GPTQ, {f"{Q}.g_idx": lambda old: old.flip(0)}, "in activation order, which its quantization_config denies"),
        (ORDERED, {f"{Q}.g_idx": lambda old: old * 0}, "does not divide the inputs into groups of 32"),
        (FP8, {f"{Q}.weight": torch.full((64, 64), torch.nan).to(torch.float8_e4m3fn)}, "q_proj.weight holds NaN"),
        (FP8, {f"{Q}.weight": lambda old: old.to(torch.float8_e5m2)}, "has type float8_e5m2"),
        (FP8, {f"{Q}.weight_scale_inv": None}, "lacks tensor layers.0.self_attn.q_proj.weight_scale_inv"),
        (PER_TENSOR, {f"{Q}.weight_zero_point": torch.ones(())}, "is not zero, and FP8 must be symmetric"),
        (INT4, {f"{Q}.weight_zero_point": torch.ones(64, 2, dtype=torch.int8)}, "said to be symmetric"),
    ],
)
def test_bad_tensors_are_refused_by_name(tmp_path, settings, changes, message):
    folder, _ = published(tmp_path, settings)
    change(folder, changes)
    with pytest.raises(ConfigError, match=message):
        load(folder)


def test_nothing_rounds_the_weights_a_second_time(tmp_path):
    folder, _ = published(tmp_path, AWQ)
    with pytest.raises(ConfigError, match="already quantized with AWQ, so --quantize_weights") as refusal:
        load(folder, quantize_weights=True, quantize_activation=True)
    assert "--quantize_activation" in str(refusal.value)
    assert "`make serve PRECISION=`" in str(refusal.value)
    with pytest.raises(ConfigError, match="already quantized with AWQ; serve it from its own files"):
        convert(EngineConfig(model_id=str(folder)), str(tmp_path / "out"))


def test_only_floats_that_do_not_fit_are_advised_to_be_quantized(tmp_path):
    for folder, advice in zip(published(tmp_path, AWQ), ("a smaller cache", "--quantize_weights"), strict=True):
        _, target, model = load(folder)
        with pytest.raises(ConfigError, match=f"does not fit.*Try {advice}"):
            derive_sizes(EngineConfig(model_id=str(folder)), model, target, 1000)


def test_mlx_is_refused_by_name(llama):
    config, settings = json.loads((llama / "config.json").read_text()), {"group_size": 64, "bits": 4}
    (llama / "config.json").write_text(json.dumps(config | {"quantization": settings, "quantization_config": settings}))
    with pytest.raises(ConfigError, match="quantized with 'MLX' are not supported"):
        opened(llama)


def test_a_traced_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "quantization_config": GPTQ}))
    with pytest.raises(ConfigError, match="GPTQ checkpoints need a native family"):
        opened(tmp_path)
