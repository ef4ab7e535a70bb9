"""Reads the IPU estimate of a program, from the profile that Poplar's options ask for."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.profiles import figures_in


class Estimate:
    def __init__(self, page):
        outcome = figures_in(page)["ipu"]
        assert "Ok" in outcome, outcome
        self.figures = outcome["Ok"]
        self.ipus, self.remedies = self.figures["ipus"], self.figures["remedies"]
        self.cycles = sum(self.figures["cycles"].values())
        self.tile = max(ipu["fullest_tile_bytes"] for ipu in self.ipus)
        self.always_live = sum(ipu["always_live_bytes"] for ipu in self.ipus)
        self.fits = self.tile <= self.figures["machine"]["tile_bytes"]

    def held(self, use):
        """The bytes of one use, over the peaks of all IPUs."""
        return sum(dict(ipu["at_peak"])[use] for ipu in self.ipus)

    def temporaries(self):
        """The most that each layer needs on a tile, by its name."""
        return {x["name"]: x["temporary_tile_bytes"] for x in self.figures["layers"]}


def estimate(compile_program, *arguments, **keywords):
    """That of the one program which the call compiles."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"autoReport.outputGraphProfile": "true", "autoReport.directory": folder}
        with mock.patch.dict(os.environ, POPLAR_ENGINE_OPTIONS=json.dumps(options)):
            compile_program(*arguments, **keywords)
        (page,) = Path(folder).glob("*/profile.html")
        return Estimate(page)


def assert_trades_time_for_memory(before, after):
    assert after.tile < before.tile
    assert after.cycles > before.cycles
