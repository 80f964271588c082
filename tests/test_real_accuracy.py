"""The default method against the best peer, on real places."""

import csv

import numpy as np
import pytest
import rasterio

import msi_fill


@pytest.mark.parametrize(("name", "limit"), [("czech-clearcut-a", 0.85), ("nantes", 0.95)])
def test_internal_beats_clear_and_knows_its_error(shared_data, name, limit):
    truth, history, gap = (
        rasterio.open(shared_data / "train" / name / f"{part}.tif").read() for part in ("truth", "history-1", "gap")
    )
    gap = gap[0] > 0
    peers = csv.DictReader((shared_data / "peers.csv").read_text().splitlines())
    clear = next(float(row["rmse"]) for row in peers if (row["case"], row["method"]) == (name, "clear"))
    filled, quality = msi_fill.fill(truth, history=history, mask=gap, no_clouds=True, quiet=True, quality=True)
    squared = np.square(filled.astype(float) - truth).mean(axis=0)[gap]
    assert np.sqrt(squared.mean()) < limit * clear
    assert 0.8 < (np.sqrt(squared) <= quality.error90[gap]).mean() < 0.97
