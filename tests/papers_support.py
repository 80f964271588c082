"""Small patches for the papers' methods, and their scripts as modules."""

import importlib.util
from pathlib import Path

import numpy as np
import rasterio
from click.testing import CliRunner

from msi_fill.core.bands import RGB
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch
from msi_fill.methods.base import Context, Sample

ROOT = Path(__file__).resolve().parents[1]
GAP = np.s_[..., 8:20, 10:24]


def ground(shape=(32, 32), bands=3, seed=0):
    """Smooth waves, in reflectance."""
    rows, columns = np.indices(shape)
    phases = np.random.default_rng(seed).uniform(0, 6, (bands, 1, 1))
    return (0.2 + 0.1 * np.sin(rows / 5 + phases) * np.cos(columns / 7)).astype(np.float32)


def image(values, gap=None, roles=RGB):
    known = np.ones(values.shape, bool)
    if gap is not None:
        known[gap] = False
    return Image(np.where(known, values, np.float32(0.9)), known, roles)


def patch_of(scene, *guides, **rasters):
    return Patch(scene, guides, Window(0, 0, *scene.values.shape[1:]), rasters)


def learned(method, patch, seed=0):
    return method.learn(Sample([patch], patch, 1), Context(seed, "cpu"))


def filled(method, patch, seed=0):
    return learned(method, patch, seed).model.fill(patch).values


def rmse(a, b):
    return np.sqrt(np.mean(np.square(a - b)))


def run(command, *words, status=0):
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def script(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
