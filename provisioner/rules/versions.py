"""Versions as tuples of numbers. A short one stands for all that begin with it: (12,) is any CUDA 12."""

import re
from dataclasses import dataclass
from functools import lru_cache

Version = tuple[int, ...]


@lru_cache(maxsize=4096)
def version(text: str) -> Version:
    """Return the leading numbers of a version: "2.5.1+cu118" gives (2, 5, 1), and text with none gives ()."""
    match = re.match(r"[0-9]{1,9}(?:\.[0-9]{1,9})*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def driver_text(numbers: Version) -> str:
    """Write a driver's version as NVIDIA does, such as 580.65.06."""
    return ".".join(f"{part:02}" for part in numbers)


def cuda_version(number: int) -> Version:
    """Read the form of CUDART_VERSION and cuDriverGetVersion: 12090 gives (12, 9), and 0 gives ()."""
    return (number // 1000, number % 1000 // 10) if number else ()


def undotted(digits: str) -> Version:
    """Read a CUDA version or capability that is written without its dot: "118" gives (11, 8)."""
    return int(digits[:-1]), int(digits[-1])


@dataclass(frozen=True)
class Span:
    """Versions from `low` to `high`, both included with all that begin with them. An empty end is open."""

    low: Version = ()
    high: Version = ()

    @classmethod
    def parse(cls, text: str) -> "Span":
        """Read a table's "11.6-12.3", "12.4-", "-12.9" or "11.8"."""
        low, dash, high = text.partition("-")
        return cls(version(low), version(high if dash else low))

    def __contains__(self, value: Version) -> bool:
        """Tell whether the value can lie inside: (11,) is in 11.2-11.5, since its minor is not known."""
        return not self.above(value) and not self.below(value)

    def above(self, value: Version) -> bool:
        """Tell whether the value is past the high end."""
        return value[: len(self.high)] > self.high[: len(value)]

    def below(self, value: Version) -> bool:
        return value[: len(self.low)] < self.low[: len(value)]

    def __str__(self) -> str:
        if self.low == self.high:
            return dotted(self.low) or "any"
        if self.low and self.high:
            return f"{dotted(self.low)} to {dotted(self.high)}"
        return f"{dotted(self.low)} or newer" if self.low else f"{dotted(self.high)} or older"
