"""What a model's tokens can see, and so whether prompts can share the work on what they have in common."""

import math
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

FULL, SLIDING = "full_attention", "sliding_attention"


def sharing_limit(model: Any) -> float:
    """Return the most tokens that a sequence may have for shared work to give what a plain pass would."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    stateful = getattr(model, "_is_stateful", False)
    if stateful or not getattr(model, "_supports_attention_backend", False) or layer_types - {FULL, SLIDING}:
        return 0
    # Doge makes a mask of its own, Dory a cache, and a RoBERTa that is made a decoder counts positions from two.
    if config.model_type in ("doge", "dory", "bert-generation", *MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return 0
    # Without layer types, nothing says which layers a window is for.
    window = None if layer_types else getattr(config, "sliding_window", None)
    # Some rotary embeddings change for the whole pass once any position is past this.
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else math.inf
    return float(min(window or math.inf, switch))


def sliding_layers(model: Any) -> dict[int, int]:
    """Return the window of each layer that has one, by its number."""
    config = model.config.get_text_config()
    kinds = enumerate(getattr(config, "layer_types", None) or ())
    return {number: config.sliding_window for number, kind in kinds if kind == SLIDING}
