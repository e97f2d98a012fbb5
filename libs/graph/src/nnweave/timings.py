"""Stored profiles: how long each backend takes for each kind of work."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Collection
from pathlib import Path

from nnweave.errors import ConfigError

__all__ = ["Timings"]

VERSION = 1
MAX_SAMPLES = 256
"""For one backend and key; the oldest go first."""


class Timings:
    """Nanoseconds by backend, `Work.key` and `Work.amount`."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[str, dict[int, float]]] = {}

    @staticmethod
    def read(path: Path) -> Timings:
        """The file's timings; none if there is no file."""
        timings = Timings()
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']}")
            for backend, keys in stored["backends"].items():
                for key, samples in keys.items():
                    for amount, time in samples:
                        timings.record(backend, key, int(amount), float(time))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise ConfigError(
                f"{path}: expected stored timings of version {VERSION} ({error}); "
                "remove it or choose another with the option `timings`"
            ) from error
        return timings

    @property
    def backends(self) -> Collection[str]:
        return self._samples.keys()

    def to_bytes(self) -> bytes:
        """The contents of a file for `read`."""
        backends = {
            backend: {key: list(samples.items()) for key, samples in keys.items()}
            for backend, keys in self._samples.items()
        }
        return json.dumps({"version": VERSION, "backends": backends}).encode()

    def record(self, backend: str, key: str, amount: int, time_ns: float) -> None:
        """A second sample for one amount is averaged with the first."""
        if not (math.isfinite(time_ns) and time_ns >= 0 and amount >= 0):
            raise ValueError(f"{time_ns} ns for an amount of {amount} is no timing")
        samples = self._samples.setdefault(backend, {}).setdefault(key, {})
        samples[amount] = (samples.pop(amount, time_ns) + time_ns) / 2
        if len(samples) > MAX_SAMPLES:
            del samples[next(iter(samples))]

    def estimate(self, backend: str, key: str, amount: int) -> float | None:
        """Interpolated between the nearest samples. Below them all it is the smallest's time, as
        overheads rule there; above them, time grows in proportion."""
        samples = self._samples.get(backend, {}).get(key)
        if not samples:
            return None
        amounts = sorted(samples)
        position = bisect_left(amounts, amount)
        if position == 0:
            return samples[amounts[0]]
        if position == len(amounts):
            return samples[amounts[-1]] * amount / max(amounts[-1], 1)
        low, high = amounts[position - 1 : position + 1]
        return samples[low] + (samples[high] - samples[low]) * (amount - low) / (high - low)
