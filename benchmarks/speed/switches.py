"""A peer's speed settings. This is apart from peer.py, which is slow to import."""

from typing import NamedTuple


class Switches(NamedTuple):
    """What a user of transformers can set in a line each to train faster."""

    products: str = "float32"  # or "oneDNN", in float32 too; or "bfloat16", by autocast
    attention: str = "sdpa"  # or "eager"
    compile: bool = False

    def __str__(self) -> str:
        words = [self.products, f"{self.attention} attention"]
        if self.compile:
            words.append("compiled")
        return ", ".join(words)
