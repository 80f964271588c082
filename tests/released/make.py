"""Make the files that tests/test_released.py opens. Run it in a new folder, with the path of that release's checkout.

PYTHONPATH=CHECKOUT python ../make.py CHECKOUT
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import rioxarray
import xarray as xr

from msi_fill.demo import landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM

SIZE = 40
BANDS = {"B02": 1, "B03": 2, "B04": 3, "B08": 7}
JOB = """scenes = ["scene.tif"]
history = ["hist*.tif"]
mask = "mask.tif"
output = "job/"
method = "internal"
keep-bands = ["B04", "B08"]
seed = 3

[set.internal]
steps = 50
"""


def write(name, values, names):
    with rasterio.open(name, "w", "GTiff", SIZE, SIZE, len(values), CRS, TRANSFORM, values.dtype, compress="zstd") as f:
        f.write(values)
        f.descriptions = names


def run(*words):
    subprocess.run([sys.executable, *words], check=True)


place = landscape(SIZE)
for name, date in (("history.tif", 0), ("scene.tif", 1)):
    write(name, np.concatenate([place.observed[date, [*BANDS.values()]], place.scl[date, None]]), (*BANDS, "SCL"))
write("mask.tif", place.mask[None].astype(np.uint8), ("gap",))

Path("job.toml").write_text(JOB)
tiny = ["--set", "adafill.width=2", "--set", "adafill.blocks=1", "--set", "adafill.steps=20"]
run(Path(sys.argv[1], "pipelines/pretrain_adafill.py"), ".", "--dates", "-o", "adafill.safetensors", *tiny)
run("-m", "msi_fill", "scene.tif", "--history", "history.tif")
run("-m", "msi_fill", "--job", "job.toml")

dates = [rioxarray.open_rasterio(name) for name in ("history.tif", "scene.tif")]
painted = dates[1].msi.fill(
    history=dates[0],
    mask=place.mask,
    no_clouds=True,
    method="adafill",
    lift="linear",
    set={"adafill.checkpoint": "adafill.safetensors", "adafill.steps": 0},
)
np.save("adafill-rgb.npy", painted.values[:3, place.mask])

filled = dates[1].msi.fill(history=dates[0]).rename("reflectance")
cube = xr.concat(dates, xr.DataArray(place.days.astype("datetime64[ns]"), dims="time")).to_dataset("band")
cube = cube.rename(dict(enumerate([*BANDS, "SCL"], 1))).drop_attrs(deep=False).msi.fill()
for name, result in (("array.nc", filled), ("cube.nc", cube)):
    for variable in (result.to_dataset() if name == "array.nc" else result).variables.values():
        variable.encoding["zlib"] = variable.ndim > 1
    result.to_netcdf(name)
