"""Where a network and its weights came from, as the manifest stores it."""

from pydantic import Field

from deploykit.common.core.schema import Spec
from deploykit.errors import join_first


class WeightSource(Spec):
    """Where weights came from and, for a checkpoint, what became of each tensor."""

    source: str
    sha256: str | None = None
    prefix: str = ""
    loaded: tuple[str, ...] = ()
    renamed: dict[str, str] = Field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    mismatched: dict[str, str] = Field(default_factory=dict)
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()

    def __str__(self) -> str:
        named = {
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "ignored": self.ignored,
            "mismatched": [f"{key} is {misfit}" for key, misfit in self.mismatched.items()],
            "missing": self.missing,
            "unexpected": self.unexpected,
        }
        parts = [f"{len(keys)} {fate} ({join_first(keys, 3)})" for fate, keys in named.items() if keys]
        if not self.loaded and not parts:
            return self.source
        under = f", under {self.prefix.rstrip('.')!r}" if self.prefix else ""
        return f"{self.source}{under}: {'; '.join([f'{len(self.loaded)} tensors loaded', *parts])}"


class Origin(Spec):
    """Where the network and its weights came from."""

    name: str
    weights: tuple[WeightSource, ...]
    weights_sha256: str
    random_weights: tuple[str, ...] = ()
    """The tensors that `--allow-random-weights` let through."""
    licence: str | None = None
    """What the model's file says of its licence."""
