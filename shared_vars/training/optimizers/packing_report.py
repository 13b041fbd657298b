"""What a packed optimizer packed, and why it left the rest."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class BucketReport:
    """Variables that share one reduction and one update."""

    variables: tuple[str, ...]
    dtype: str
    devices: tuple[str, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Skip:
    """A variable that takes the ordinary path."""

    variable: str
    reason: str


@dataclasses.dataclass(frozen=True)
class PackingReport:
    """Each variable is in a bucket or skipped. One that only some steps can pack is both."""

    total: int
    buckets: tuple[BucketReport, ...]
    skipped: tuple[Skip, ...]

    def __str__(self) -> str:
        packed = sum(len(bucket.variables) for bucket in self.buckets)
        if not self.total:
            return "nothing is packed yet: the optimizer is not built"
        lines = [f"packed {packed} of {self.total} variables"]
        for number, bucket in enumerate(self.buckets):
            lines.append(
                f"  bucket {number}: {len(bucket.variables)} {bucket.dtype} variables, "
                f"{bucket.nbytes:,} bytes"
            )
        by_reason: dict[str, list[str]] = {}
        for skip in self.skipped:
            by_reason.setdefault(skip.reason, []).append(skip.variable)
        for reason, names in by_reason.items():
            rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  skipped {', '.join(names[:3])}{rest}: {reason}")
        return "\n".join(lines)
