"""Make a library's config small, and keep every kind of layer. The vocabulary stays, as the data needs it."""

import contextlib
import re
from typing import Any

HEADS, HEAD_WIDTH, LAYERS, EXPERTS, CHOSEN_EXPERTS = 2, 16, 2, 4, 2
WIDTH = HEADS * HEAD_WIDTH
DEPTH = re.compile(r"(num_hidden|n|num|(num_)?(en|de)coder)_layers?|depth|num_blocks")
# The most that each entry may be, by its name. The first that fits counts.
LIMITS = {
    r"(num|n)_(routed_|local_)?experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|experts_per_token|moe_(top_?)?k|top_k_experts": CHOSEN_EXPERTS,
    r"n_group|topk_group|n_groups|first_k_dense_replace|n_shared_experts": 1,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_ff|hidden_dim|mamba_d_ssm": 2 * WIDTH,
    r"(out_)?hidden_size|n_embd|d_model|dim|embed_dim|embedding_size|word_embed_proj_dim|projection_dim": WIDTH,
    r".*lora_rank|pooler_hidden_size|cross_attention_dim|mamba_d_head|hidden_size_per_layer_input": WIDTH,
    r".*(attention_|key_|value_|num_|n_)heads?": HEADS,
}
OF_A_HEAD = re.compile(r".*head_dim|d_kv|rotary_dim")
KEY_HEADS = ("num_key_value_heads", "num_kv_heads")


def shrink(config: Any) -> None:
    """In place. A second call changes nothing."""
    entries = dict(vars(config))
    for name in getattr(config, "sub_configs", {}):
        if hasattr(entries.get(name), "to_dict"):
            shrink(entries[name])
    numbers = {name: value for name, value in entries.items() if type(value) is int}
    changes: dict[str, Any] = {}
    for name, value in numbers.items():
        limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), value)
        changes[name] = min(value, limit)
    if heads := numbers.get("num_attention_heads"):
        changes |= {name: 1 for name in KEY_HEADS if numbers.get(name, heads) < heads}  # They stay shared.
    changes |= _fewer_layers(entries, numbers) | _narrower_heads(config, numbers)
    for name, value in changes.items():
        if value != entries[name]:
            with contextlib.suppress(AttributeError, NotImplementedError):  # It follows from the others.
                setattr(config, name, value)


def _fewer_layers(entries: dict[str, Any], numbers: dict[str, int]) -> dict[str, Any]:
    """A list with an entry for each layer keeps the first of each kind."""
    changes: dict[str, Any] = {}
    for name, depth in numbers.items():
        if not DEPTH.fullmatch(name) or depth <= LAYERS:
            continue
        lists = {key: value for key, value in entries.items() if isinstance(value, list) and len(value) == depth}
        kinds = [repr([values[layer] for values in lists.values()]) for layer in range(depth)]
        kept = sorted({*range(LAYERS), *map(kinds.index, kinds)})
        periods = [value for key, value in numbers.items() if re.search(r"(layer_period|sparse_step|layer_freq)$", key)]
        kept = sorted({*kept, *range(min(depth, max(periods, default=0)))})
        changes |= {name: len(kept)} | {key: [values[layer] for layer in kept] for key, values in lists.items()}
    return changes


def _narrower_heads(config: Any, numbers: dict[str, int]) -> dict[str, int]:
    """Rotary settings that hold a list have an entry for each of a head's frequencies, so such heads stay as wide."""
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if any(isinstance(value, list) for value in rotary.values()):
        head = numbers.get("head_dim") or config.hidden_size // config.num_attention_heads
        return {"hidden_size": min(config.hidden_size, HEADS * head)}
    changes = {name: min(value, HEAD_WIDTH) for name, value in numbers.items() if OF_A_HEAD.fullmatch(name)}
    if "expand" in numbers and "head_dim" in numbers:  # Mamba's heads make up that many times the width.
        changes["head_dim"] = numbers["expand"] * HEAD_WIDTH
    if "qk_head_dim" in changes:  # It is the sum of its parts with and without rotation.
        changes["qk_head_dim"] = changes.get("qk_nope_head_dim", 0) + changes.get("qk_rope_head_dim", 0)
    return changes


def of_a_diffusion_model(config: dict[str, Any]) -> dict[str, Any]:
    """The changes to a diffusers config. Its kinds of block are listed there, and all stay."""
    limits = {"block_out_channels": WIDTH, "cross_attention_dim": WIDTH, "num_attention_heads": HEADS}
    limits |= dict.fromkeys(("layers_per_block", "transformer_layers_per_block", "num_layers", "num_single_layers"), 1)
    limits |= dict.fromkeys(("joint_attention_dim", "pooled_projection_dim", "caption_channels"), WIDTH)
    if "block_out_channels" in config:  # A U-Net takes this for its number of heads.
        limits["attention_head_dim"] = HEADS
    changes: dict[str, Any] = {}
    for name, limit in limits.items():
        if isinstance(value := config.get(name), list | tuple):
            changes[name] = [min(one, limit) for one in value]
        elif type(value) is int:
            changes[name] = min(value, limit)
    return changes
