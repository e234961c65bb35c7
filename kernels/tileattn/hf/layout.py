"""Reads from a model's config what its layers store, and how far back each looks."""

from typing import Any

from tileattn.hf.refusal import refuse

# The setting that holds the window of each type of layer
WINDOWS = {"full_attention": None, "sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Their masks have no window. They count on the cache to drop old tokens.
WINDOWED_BY_CACHE = "moshi", "kyutai_speech_to_text"


def layer_windows(config: Any) -> list[int | None]:
    """Return each decoder layer's window, or None. Raises ValueError unless all of them can use a paged cache."""
    text = config.get_text_config(decoder=True)
    if getattr(config, "global_config", None):
        refuse("a PagedCache for a model with several stacks of layers (global_config)")
    if latent_dims(config) and any(getattr(text, "kv_sharing_modes", None) or ()):
        refuse("a PagedCache for layers that share a latent (kv_sharing_modes)")
    if text.model_type in WINDOWED_BY_CACHE:
        refuse(f"a PagedCache for a model whose cache applies its sliding window ({text.model_type})")
    layer_types = getattr(text, "layer_types", None)
    if others := set(layer_types or ()) - WINDOWS.keys():
        refuse(f"a PagedCache for layer_types {', '.join(sorted(others))}")
    if not layer_types:
        window = getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None)
        return [window] * (getattr(text, "num_decoder_layers", None) or text.num_hidden_layers)
    return [getattr(text, setting) if (setting := WINDOWS[kind]) else None for kind in layer_types]


def latent_dims(config: Any) -> tuple[int, int] | None:
    """Return the channels of the latent and of the rotary key, if the model has latent attention."""
    text = config.get_text_config(decoder=True)
    return (text.kv_lora_rank, text.qk_rope_head_dim) if getattr(text, "kv_lora_rank", None) else None
