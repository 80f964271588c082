"""One real case, saved in each of the ways that users hold scenes, is filled as well as its clean form."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.warp import Resampling, calculate_default_transform, reproject

from msi_fill import fill_file
from msi_fill.demo import BANDS
from msi_fill.demo.synthetic import CRS, TRANSFORM

SIDE, MARGIN = 144, 12
STAC = "coastal blue green red rededge1 rededge2 rededge3 nir nir08 nir09 cirrus swir16 swir22".split()  # noqa: SIM905
METRES = (60, 10, 10, 10, 20, 20, 20, 10, 20, 60, 60, 20, 20)
OLI = [0, 1, 2, 3, 8, 11, 12]


class Case:
    """A piece of a real pair, and ways to save and score it."""

    def __init__(self, folder, data, write_tif):
        def read(name):
            with rasterio.open(data / "train" / "saclay_e" / f"{name}.tif") as file:
                return file.read(window=tuple((start, start + SIDE + 2 * MARGIN) for start in (0, 100)))

        inner = np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
        self.folder, self.write_tif, self.wide_history = folder, write_tif, read("history-1")
        self.truth, self.history = read("truth")[inner], self.wide_history[inner]
        self.gap = (read("gap")[inner][0, ::2, ::2] > 0).repeat(2, 0).repeat(2, 1)  # whole pixels at 20 m too
        self.scene = np.where(self.gap, np.uint16(9000), self.truth)
        self.clean = {"scene": self.save(self.scene), "history": self.save(self.history), "mask": self.save(self.gap)}
        self.error = self.fill() - self.truth

    def path(self, suffix=""):
        return self.folder / f"{len(list(self.folder.iterdir()))}{suffix}"

    def save(self, values, names=None, scaling=None, **profile):
        path = self.write_tif(self.path(".tif"), values, names, **profile)
        if scaling:
            with rasterio.open(path, "r+") as file:
                file.scales, file.offsets = ([number] * file.count for number in scaling)
        return path

    def fill(self, **changes):
        options = self.clean | {"method": "linear", "no_clouds": True, "quiet": True} | changes
        with rasterio.open(fill_file(output=self.path(".tif"), **options).output) as file:
            return file.read().astype(float)

    def ratio(self, filled, bands=slice(None), part=np.s_[:, :]):
        """The gap's RMSE over that of the clean form, on the same bands and pixels."""
        errors = filled - self.truth[bands][:, *part], self.error[bands][:, *part]
        own, clean = (np.sqrt(np.mean(error[:, self.gap[part]] ** 2)) for error in errors)
        return own / clean

    def per_band(self, values):
        (folder := self.path()).mkdir()
        for name, band, step in zip(BANDS, values, np.array(METRES) // 10, strict=True):
            coarse = band.reshape(SIDE // step, step, -1, step).mean(axis=(1, 3)).round().astype("u2")
            self.write_tif(folder / f"T31UDP_{name}.tif", coarse, transform=TRANSFORM @ Affine.scale(step))
        return folder

    def warped(self, values, crs, resampling, margin=0, **options):
        own = TRANSFORM @ Affine.translation(-margin, -margin)
        side = values.shape[-1]
        transform, *size = calculate_default_transform(
            CRS, crs, side, side, *own @ (0, side), *own @ (side, 0), **options
        )
        target = np.zeros((len(values), *size[::-1]), values.dtype)
        reproject(values, target, own, src_crs=CRS, dst_transform=transform, dst_crs=crs, resampling=resampling)
        return self.save(target, crs=crs, transform=transform)


@pytest.fixture(scope="module")
def case(tmp_path_factory, shared_data, write_tif):
    return Case(tmp_path_factory.mktemp("forms"), shared_data, write_tif)


def both(case, store, bands=slice(None), load=lambda values: values, **saving):
    files = {key: case.save(store(getattr(case, key)[bands]), **saving) for key in ("scene", "history")}
    return case.ratio(load(case.fill(**files)), bands)


def with_extras(case):
    noise = np.random.default_rng(0).integers(0, 9000, (3, SIDE, SIDE), "u2")
    extras = np.concatenate([noise, np.full((1, SIDE, SIDE), 4, "u2")])
    filled = case.fill(scene=case.save(np.concatenate([case.scene, extras]), [*BANDS, "AOT", "WVP", "TCI_R", "SCL"]))
    np.testing.assert_array_equal(filled[13:], extras)
    return case.ratio(filled[:13])


def masked_by(case, gap, clear, dtype="u2", step=1, **saving):
    layer = np.where(case.gap, gap, clear).astype(dtype)[::step, ::step]
    return case.ratio(case.fill(mask=case.save(layer, transform=TRANSFORM @ Affine.scale(step), **saving)))


def gap_as(case, value, dtype, **saving):
    return case.ratio(
        case.fill(scene=case.save(np.where(case.gap, value, case.truth.astype(dtype)), **saving), mask=None)
    )


def district(case):
    filled = case.fill(aoi=(*TRANSFORM @ (30, 120), *TRANSFORM @ (130, 20)), keep_bands="red,B8")
    return case.ratio(filled, [3, 7], np.s_[20:120, 30:130])


def shifted(case, rows, columns):
    history = case.wide_history[:, MARGIN + rows :, MARGIN + columns :][:, :SIDE, :SIDE]
    return case.ratio(case.fill(history=case.save(history)))


SAVED = {
    "unnamed": lambda c: both(c, np.asarray, names=()),
    "STAC names": lambda c: both(c, np.asarray, names=STAC),
    "no CRS": lambda c: both(c, np.asarray, crs=None, transform=None),
    "scene reversed": lambda c: c.ratio(c.fill(scene=c.save(c.scene[::-1], [n.lower() for n in BANDS[::-1]]))[::-1]),
    "history reversed": lambda c: c.ratio(c.fill(history=c.save(c.history[::-1], STAC[::-1]))),
    "other layers": with_extras,
    "history without B10": lambda c: c.ratio(c.fill(history=c.save(np.delete(c.history, 10, axis=0)))),
    "reflectance": lambda c: both(c, lambda dn: (dn / 10000).astype("f4"), load=lambda values: values * 10000),
    "float DN": lambda c: both(c, lambda dn: dn.astype("f8")),
    "tagged offset": lambda c: both(c, lambda dn: dn + 1000, load=lambda dn: dn - 1000, scaling=(1e-4, -0.1)),
    "offset on both": lambda c: both(c, lambda dn: dn + 1000, load=lambda dn: dn - 1000),
    "offset on the scene": lambda c: c.ratio(c.fill(scene=c.save(c.scene + 1000)) - 1000),
    "offset on the history": lambda c: c.ratio(c.fill(history=c.save(c.history + 1000))),
    "untagged zeros": lambda c: gap_as(c, 0, "u2"),
    "NaN": lambda c: gap_as(c, np.nan, "f4"),
    "nodata": lambda c: gap_as(c, -32768, "i2", nodata=-32768),
    "mask of 255": lambda c: masked_by(c, 255, 0, "u1", nodata=0),
    "SCL at 20 m": lambda c: masked_by(c, 9, 4, "u1", step=2),
    "QA60": lambda c: masked_by(c, 1024, 0),
    "QA_PIXEL": lambda c: masked_by(c, 22280, 21824),
    "district": district,
    "wider history": lambda c: c.ratio(
        c.fill(history=c.save(c.wide_history, transform=TRANSFORM @ Affine.translation(-MARGIN, -MARGIN)))
    ),
}
RESAMPLED = {
    "history in degrees": lambda c: c.ratio(
        c.fill(history=c.warped(c.wide_history, "EPSG:4326", Resampling.cubic, MARGIN))
    ),
    "history in Web Mercator": lambda c: c.ratio(
        c.fill(history=c.warped(c.wide_history, "EPSG:3857", Resampling.bilinear, MARGIN))
    ),
    "history at 5 m": lambda c: c.ratio(c.fill(history=c.warped(c.history, CRS, Resampling.cubic, resolution=5))),
    "history at 20 m": lambda c: c.ratio(c.fill(history=c.warped(c.history, CRS, Resampling.average, resolution=20))),
    "history as band files": lambda c: c.ratio(c.fill(history=c.per_band(c.history))),
    "mask in degrees": lambda c: c.ratio(
        c.fill(mask=c.warped(c.gap[None].astype("u1"), "EPSG:4326", Resampling.nearest, resolution=1e-5))
    ),
    "history 3 pixels off": lambda c: shifted(c, 3, -2),
}


@pytest.mark.parametrize("form", [*SAVED, *RESAMPLED])
def test_each_form_scores_like_the_clean_one(case, form, record_property):
    record_property("ratio", ratio := float((SAVED | RESAMPLED)[form](case)))
    assert ratio <= (1.03 if form in SAVED else 1.10)


@pytest.mark.parametrize("bands", [OLI, [1, 2, 3, 7], [3]], ids=["7 bands", "4 bands", "1 band"])
def test_landsats_encoding_scores_like_the_same_bands_of_sentinel_2(case, bands):
    names = [f"SR_B{OLI.index(8 if band == 7 else band) + 1}" for band in bands]
    clean = both(case, np.asarray, bands, names=[BANDS[band] for band in bands])
    landsat = both(
        case, lambda dn: ((dn + 2000) / 0.275).round().astype("u2"), bands, lambda dn: dn * 0.275 - 2000, names=names
    )
    assert landsat <= 1.03 * clean
