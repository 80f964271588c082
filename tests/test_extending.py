"""A method from outside the package: the one that docs/extending.md shows."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rioxarray
from distributed import LocalCluster
from papers_support import ROOT, read, run, script

import msi_fill
from msi_fill import cli, methods

FLAT, SCORE, BOUNDED = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
MORE = """
from pathlib import Path

@dataclass(frozen=True)
class Linear(Flat):
    pass

@dataclass(frozen=True, kw_only=True)
class Typed(Flat):
    sizes: tuple[int, ...]
    weights: Path | None = field(default=None, metadata={"path": True})

class Nearest(Method, Model):
    interpolates = True

    def learn(self, sample, context):
        return Learned(self)

    def fill(self, patch):
        return Estimate(min(patch.guides, key=lambda guide: abs(guide.days)).values)

class Unfinished(Method):
    pass
"""
INPUTS = ("scene.tif", "--history", "history.tif", "--mask", "mask.tif", "--no-clouds")


@pytest.fixture(autouse=True)
def flat(tifs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("flat.py").write_text(FLAT + BOUNDED + MORE)
    yield
    sys.modules.pop("flat", None)


def test_every_interface_gives_the_same_pixels(place):
    run(cli.command, *INPUTS, "--method", "flat:Flat", "--set", "flat.quantile=0.1")
    found = read("scene_filled.tif")
    levels = np.quantile(place.scene[:, ~place.mask], 0.1, axis=1)
    assert np.allclose(found[:, place.mask], levels[:, None], rtol=0.15, atol=1)
    options = {"method": "flat:Flat", "set": {"flat:Flat.quantile": 0.1}, "no_clouds": True, "mask": place.mask}
    assert np.array_equal(msi_fill.fill(place.scene, history=place.history, **options), found)
    lazy = rioxarray.open_rasterio("scene.tif", chunks=48).msi.fill(history="history.tif", **options)
    assert np.array_equal(lazy.compute(), found)
    with rasterio.open("scene_filled.tif") as file:
        assert file.tags()["MSI_FILL_METHOD"] == "flat:Flat"
        assert json.loads(file.tags()["MSI_FILL_SETTINGS"])["flat.quantile"] == 0.1


def test_a_job_finds_the_module_beside_it_and_drops_its_settings_with_it():
    Path("jobs").mkdir()
    Path("flat.py").rename("jobs/flat.py")
    Path("jobs/job.toml").write_text('method = "flat:Typed"\n[set.typed]\nsizes = [1, 2]\nweights = "job.toml"')
    assert '"typed.sizes": [1, 2]' in run(cli.command, *INPUTS, "--job", "jobs/job.toml", "--json")
    assert "typed.sizes (required)" in run(cli.command, "--job", "jobs/job.toml", "--list-settings")
    run(cli.command, *INPUTS, "--job", "jobs/job.toml", "--method", "linear", "-o", "linear.tif")


def test_its_settings_are_listed_and_typed():
    assert "flat.quantile = 0.5\n    which of" in run(cli.command, "--method", "flat:Flat", "--list-settings")
    method = methods.build("flat:Typed", None, {"Typed.sizes": "3,4", "typed.weights": "flat.py"})
    assert (method.sizes, method.weights) == ((3, 4), Path("flat.py").resolve())


def test_a_rerun_notices_another_class_and_an_edit():
    run(cli.command, *INPUTS, "--method", "flat:Linear")
    assert '"skipped"' in run(cli.command, *INPUTS, "--method", "flat:Linear", "--json")
    for other in ("flat:Flat", "linear"):
        assert "other settings" in run(cli.command, *INPUTS, "--method", other, status=1)
    Path("flat.py").write_text((FLAT + BOUNDED + MORE).replace("np.quantile", "2 * np.quantile"))
    del sys.modules["flat"]
    assert "other settings (linear.class)" in run(cli.command, *INPUTS, "--method", "flat:Linear", status=1)


def test_it_runs_on_workers_that_cannot_import_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    loopback = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", **loopback) as cluster:
        monkeypatch.chdir(tmp_path)
        run(cli.command, *INPUTS, "--method", "flat:Flat", "--scheduler", cluster.scheduler_address, "-o", "far.tif")
    run(cli.command, *INPUTS, "--method", "flat:Flat", "-o", "near.tif")
    assert np.array_equal(read("far.tif"), read("near.tif"))


def test_holdouts_give_it_error_bounds(place):
    filled, quality = msi_fill.fill(place.scene, mask=place.mask, method="flat:Bounded", quality=True)
    errors = np.sqrt(np.square(filled - place.truth.astype(float)).mean(axis=0))
    assert 0.75 < (errors <= quality.error90)[place.mask].mean() < 0.99
    assert quality.summary.self_check.rmse > 0


def test_it_can_estimate_a_date_between_two(write_tif, place):
    Path("series").mkdir()
    for day, values in {"2024-06-01": place.history, "2024-06-21": place.truth}.items():
        write_tif(f"series/{day}.tif", values)
    run(cli.command, "series", "--no-clouds", "--at", "2024-06-05", "--method", "flat:Nearest", "-o", "steps/")
    assert np.array_equal(read(*Path("steps").glob("*filled.tif")), place.history)


def test_it_can_be_stage_one(place):
    run(cli.command, *INPUTS, "--method", "flat:Flat", "--lift", "linear")
    flat = np.ptp(read("scene_filled.tif")[:, place.mask], axis=1) == 0
    assert np.flatnonzero(flat).tolist() == [1, 2, 3]


def test_it_can_be_scored(capsys, place, write_tif):
    exec(SCORE, {})
    ours, linear = (int(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert ours > 2 * linear > 0
    Path("cases/farm").mkdir(parents=True)
    for name, values in {"truth": place.truth, "history-1": place.history, "gap": place.mask}.items():
        write_tif(f"cases/farm/{name}.tif", values)
    words = ["cases", "--table", "2", "--row", "flat:Flat", "--set", "flat.quantile=0.4"]
    assert re.search(r"\| flat:Flat \| 0\.\d+ ", run(script("benchmarks/paper_tables.py").main, *words))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Flat", "no module absent"),
        ("flat:Round", "no Round in .*flat.py"),
        ("flat.py:Flat", "write flat:Flat"),
        ("flat:", "write flat:Flat"),
        ("flat:FlatModel", "derives from"),
        ("flat:Unfinished", "must define learn"),
        ("flat:Typed", "typed.sizes has no default"),
        ("broken:Flat", r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_a_wrong_name_gets_one_line(name, message):
    Path("broken.py").write_text("\n1 / 0")
    said = run(cli.command, *INPUTS, "--method", name, status=2)
    assert re.search(message, said) and said.count("\n") == 1


def test_the_public_names_load_only_when_used():
    code = "import sys, msi_fill.methods as m; assert 'numpy' not in sys.modules; [getattr(m, n) for n in m.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True)
