"""The latencies of micro-batches, from the times of their transfers."""

import math
from typing import NamedTuple

# The start and the end of each transfer of one stream, by `time.perf_counter`.
Transfers = list[tuple[float, float]]
Spread = tuple[float, float, float]


class Timers(NamedTuple):
    """The transfers of the last call: those of each input, and those of each output."""

    inputs: list[Transfers]
    outputs: list[Transfers]
    # Those of the whole run, which stand in for a side that has no transfers.
    start: float
    end: float

    def counters(self) -> dict[str, list[list[float]]]:
        """For each kind of moment, a list for each tensor with an entry for each transfer."""
        return {
            kind + suffix: [[transfer[side] for transfer in stream] for stream in streams]
            for kind, streams in (("input", self.inputs), ("output", self.outputs))
            for side, suffix in enumerate(("", "_complete"))
        }

    def latency(self, part: str) -> Spread:
        """The least, the most and the mean seconds of "whole", "inputs", "outputs" or "compute"."""
        inputs = [x for x in self.inputs if x] or [[(self.start, self.start)]]
        outputs = [x for x in self.outputs if x] or [[(self.end, self.end)]]
        count = min(len(stream) for stream in (*inputs, *outputs))
        seconds = [
            _parts(_turn(inputs, index, count), _turn(outputs, index, count))[part]
            for index in range(count)
        ]
        return min(seconds), max(seconds), sum(seconds) / count


def _turn(streams: list[Transfers], index: int, count: int) -> Transfers:
    """Each stream's last transfer in one of `count` turns. An output may skip micro-batches."""
    return [stream[(index + 1) * len(stream) // count - 1] for stream in streams]


def _parts(taken: Transfers, given: Transfers) -> dict[str, float]:
    starts, ends = zip(*taken, *given, strict=True)
    whole, inputs = max(ends) - min(starts), _covered(taken)
    transfers = _covered([*taken, *given])
    return {
        "whole": whole,
        "inputs": inputs,
        "outputs": transfers - inputs,
        "compute": max(whole - transfers, 0.0),
    }


def _covered(transfers: Transfers) -> float:
    """The time in which any is under way. With replicas they overlap."""
    seconds, reached = 0.0, -math.inf
    for start, end in sorted(transfers):
        seconds += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return seconds
