"""What a bench found."""

from dataclasses import dataclass, field


@dataclass
class Measurement:
    """Each list has one figure for each repeat. This is stored, so a new field needs a default."""

    decode_tok_s: list[float] = field(default_factory=list)
    ttft_s: list[float] = field(default_factory=list)
    prefill_tok_s: list[float] = field(default_factory=list)
    throughput_tok_s: dict[int, list[float]] = field(default_factory=dict)
    """By the number of streams."""
    own_decode_tok_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: list[int] = field(default_factory=list)
    hidden_tokens: int = 0
    cached_tokens: int = 0
    streams: int = 1
    memory_bytes: int | None = None
    on_gpu: bool = False
    disk_bytes: int | None = None
    bytes_per_token: int | None = None
    bandwidth: float | None = None
    format: str | None = None
    runtime: str = ""
    card: str | None = None
