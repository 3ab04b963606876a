"""Block and batch sizes from a model's config.json."""

import json
import math

import pytest
from installed_command import records_of, run

SHORT = (
    "bench --backend=TCP --num_iter=1 --large_blk_iter_ftr=1 --warmup_iter=0 --pool_size=1"
    " --prompt_tokens=17 --check_consistency"
)
GQA = {
    "num_hidden_layers": 3,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
MLA = {**GQA, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def geometry(path, flags=""):
    (row,) = records_of(f"{SHORT} --model_config={path} {flags}")
    assert row["scattered"]
    return row["block_size"], row["batch_size"]


@pytest.mark.parametrize(
    ("config", "flags", "block", "batch"),
    [
        (GQA, "", 32768, 12),
        (GQA, "--tensor_parallel_size=4 --kv_cache_dtype=fp8", 4096, 12),
        (GQA, "--tensor_parallel_size=16 --tokens_per_block=32", 8192, 6),
        ({**GQA, "head_dim": 64}, "", 16384, 12),
        ({**GQA, "head_dim": None, "num_key_value_heads": None}, "", 131072, 12),
        ({**GQA, "model_type": "gemma3_text"}, "", 65536, 12),
        ({**GQA, "layer_types": ["linear_attention", "full_attention", "mamba"]}, "", 32768, 4),
        ({"text_config": without(GQA, "torch_dtype"), "dtype": "float32"}, "", 65536, 12),
        (
            {"n_layer": 1, "n_embd": 64, "n_head": 2, "multi_query": True, "dtype": "half"},
            "",
            1024,
            4,
        ),
        ({'NaN"': math.nan, "limit": [-math.inf, math.inf], **GQA}, "", 32768, 12),
        ({**GQA, "kv_lora_rank": None, "qk_rope_head_dim": 0}, "", 32768, 12),
        (MLA, "--tensor_parallel_size=8", 18432, 6),
        (MLA, "--tokens_per_block=1", 1152, 51),
    ],
)
def test_geometry(tmp_path, config, flags, block, batch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert geometry(tmp_path, flags) == (block, batch)


LAYER = 2 * 8 * 128 * 2  # GQA's bytes for a token: keys and values, heads, their size, bfloat16
LATENT = (512 + 64) * 2
MIXED = {**GQA, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
GLOBAL = {"global_head_dim": 512, "num_global_key_value_heads": 1}
INDEXED = {**MLA, "index_head_dim": 128}
NAS = [{"no_op": True}, {"replace_with_linear": True}, {"n_heads_in_group": 16}]
SPARSE = {"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 128}
FAMILIES = {
    "no dtype": (without(GQA, "torch_dtype"), 3 * LAYER),
    "fp8 cache": (
        {**GQA, "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}},
        1.5 * LAYER,
    ),
    "harmless keys": ({**GQA, "attention_bias": True, "num_nextn_predict_layers": 1}, 3 * LAYER),
    "DeciLM": ({**GQA, "block_configs": [{"attention": each} for each in NAS]}, LAYER / 4),
    "MiMo V2": (
        {**GQA, "hybrid_layer_pattern": [0, 1, 1], "v_head_dim": 64, "swa_num_key_value_heads": 16},
        (8 + 2 * 16) * (128 + 64) * 2,
    ),
    "Gemma 3n": ({**GQA, "num_kv_shared_layers": 1}, 2 * LAYER),
    "Gemma 4": (MIXED | GLOBAL, 2.5 * LAYER),
    "small Gemma 4": (MIXED | GLOBAL | {"attention_k_eq_v": False}, 6 * LAYER),
    "per layer": ({**GQA, "per_layer_config": {"02": {"head_dim": 256}}}, 4 * LAYER),
    "DeepSeek V3.2": (INDEXED, 3 * (LATENT + 132)),
    "GLM 5.2": (INDEXED | {"indexer_types": ["full", "shared", "shared"]}, 3 * LATENT + 132),
    "indexer period": (INDEXED | {"index_topk_freq": 4}, 3 * LATENT + 2 * 132),
    "Kimi Linear": ({**MLA, "linear_attn_config": {"full_attn_layers": [1, 3]}}, 2 * LATENT),
    "LongCat": (
        without(MLA, "num_hidden_layers") | {"model_type": "longcat_flash", "num_layers": 2},
        4 * LATENT,
    ),
    "MiniMax M1": ({**GQA, "attn_type_list": [0, 1, 1]}, 2 * LAYER),
    "MiniMax M3": ({**GQA, "sparse_attention_config": SPARSE}, 3 * LAYER + 2 * 256),
    "Nemotron-H": ({**GQA, "hybrid_override_pattern": "M*E"}, LAYER),
    "Nemotron 3": (
        without(GQA, "num_hidden_layers") | {"layers_block_type": ["moe", "attention"] * 2},
        2 * LAYER,
    ),
    "Jamba": ({**GQA, "attn_layer_period": 2, "attn_layer_offset": 0}, 2 * LAYER),
    "Qwen3-Next": ({**GQA, "full_attention_interval": 2}, LAYER),
    "Llama 3.2 Vision": ({"text_config": {**GQA, "cross_attention_layers": [1]}}, 2 * LAYER),
    "Step 3.5": (
        without(GQA, "num_key_value_heads")
        | {"num_attention_groups": 8, "layer_types": ["full_attention"] * 4},
        3 * LAYER,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_has_the_bytes_of_the_familys_cache(tmp_path, family):
    config, bytes_per_token = FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps(config))
    block, batch = geometry(tmp_path, "--tokens_per_block=1 --prompt_tokens=100")
    assert batch == math.ceil(100 * bytes_per_token / block)


def test_a_quantized_cache_is_found_beside_the_file_and_the_flag_wins(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GQA))
    quantization = {"quantization": {"kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantization))
    assert geometry(tmp_path) == (16384, 12)
    assert geometry(tmp_path, "--kv_cache_dtype=bfloat16") == (32768, 12)


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(GQA, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert geometry(path) == (32768, 12)


@pytest.mark.parametrize(
    ("content", "flags", "complaint"),
    [
        (None, "", "cannot read its config.json: No such file"),
        (b"", "", "line 1"),
        (b'{\n"a": }', "", "not valid JSON at line 2"),
        (json.dumps(GQA).encode("utf-16"), "", "save it as UTF-8"),
        ([], "", "no num_hidden_layers"),
        (
            {**GQA, "quantization_config": {"kv_cache_scheme": {"num_bits": 4}}},
            "",
            "kv_cache_scheme",
        ),
        (without(MLA, "qk_rope_head_dim"), "", "no qk_rope_head_dim"),
        ({**GQA, "num_key_value_heads": "8"}, "", "not text in quotes"),
        ({**GQA, "num_key_value_heads": math.inf}, "", "num_key_value_heads must be a whole"),
        ({**GQA, "torch_dtype": "NaN"}, "", "'NaN' is unknown"),
        ({**MLA, "kv_lora_rank": None}, "", "no kv_lora_rank"),
        ({**GQA, "num_attention_heads": 0}, "", "num_attention_heads must be"),
        ({**GQA, "hidden_size": 1e30}, "", "hidden_size must be"),
        ({**GQA, "hidden_size": 4097}, "", "no head_dim"),
        ({**GQA, "qk_rope_head_dim": 64, "compress_ratios": [4]}, "", "compress_ratios may"),
        ({**GQA, "kv_reuse": 2, "odd_layers": [1], "odd_heads": 0}, "", "kv_reuse, odd_layers may"),
        ({**GQA, "swa_head_dim": 64}, "", "swa_head_dim may"),
        ({**GQA, "per_layer_config": {"1": {"skip": ["attention"]}}}, "", "skip may"),
        ({**GQA, "hybrid_override_pattern": "M*"}, "", "no entry for layer 2"),
        ({**MLA, "linear_attn_config": {}}, "", "linear_attn_config is not understood"),
        ({**GQA, "num_kv_shared_layers": 3}, "", "none of its layers"),
        ({**GQA, "layer_types": ["new_attention"] * 3}, "", "'new_attention', which is not"),
        ({**GQA, "multi_query": "true"}, "", "multi_query must be true or false"),
        (GQA, "--tensor_parallel_size=3", "8 KV heads cannot be shared"),
        (GQA, "--kv_cache_dtype=int3", "'int3' is unknown"),
        (GQA, "--max_block_size=4096", "--max_block_size does not go with"),
        (GQA, "--prompt_tokens=16777216", "--total_buffer_size"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, content, flags, complaint):
    if content is not None:
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "config.json").write_bytes(text)
    result = run(f"{SHORT} --model_config={tmp_path} {flags}")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
