"""Remote files, from a server on 127.0.0.1 that fails, stalls and counts."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine

from msi_fill import fill_file, fill_files
from msi_fill.demo.synthetic import TRANSFORM
from msi_fill.errors import InputError, OutputError
from msi_fill.sources import open_scene
from msi_fill.sources.raster import open_raster

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}


def whole(scene):
    return scene.read(scene.grid.window).values


def test_no_sidecar_is_probed_and_no_token_shows(server, tifs, place):
    server.token = "sig=secret"
    scene = open_scene(f"{server.url}/scene.tif?sig=secret")
    np.testing.assert_array_equal(whole(scene), place.scene)
    assert set(server.requests) == {"scene.tif"} and "secret" not in repr(scene)


def test_a_format_with_a_header_file_still_finds_it(server, tifs, place, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "1")  # rasterio holds up this process's server as it lists files
    rasterio.shutil.copy(tifs.scene, server.folder / "envi.img", "ENVI")
    np.testing.assert_array_equal(whole(open_raster(f"{server.url}/envi.img", "envi")), place.scene)


@pytest.mark.parametrize("faults", [[429, 503], [None, 500, 502], [None, None, 503, 503], [None, None, "cut"]])
def test_passing_faults_are_retried(server, tifs, place, faults):
    server.faults["scene.tif"] = list(faults)
    np.testing.assert_array_equal(whole(open_scene(f"{server.url}/scene.tif")), place.scene)
    assert not server.faults["scene.tif"]


@pytest.mark.parametrize("status", [403, 404, 429, 503])
@pytest.mark.parametrize("answered", [0, 1, 2])
def test_a_lasting_fault_is_named_by_its_status_and_not_remembered(server, tifs, place, status, answered):
    url = f"{server.url}/scene.tif?sig=secret"
    server.faults["scene.tif"] = [None] * answered + [status] * 200
    with pytest.raises(InputError, match=f"scene.tif .* HTTP {status}") as error:
        whole(open_scene(url))
    assert "secret" not in str(error.value)
    server.faults.clear()
    np.testing.assert_array_equal(whole(open_scene(url)), place.scene)


def test_a_stall_times_out(server, tifs, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "1")
    server.faults["scene.tif"] = ["stall"] * 9
    with pytest.raises(InputError, match=r"scene.tif .* timed out"):
        open_scene(f"{server.url}/scene.tif")


def test_a_stall_blocks_neither_another_file_nor_a_signal(server, tifs, place):
    server.faults["scene.tif"] = ["stall"]
    read = []

    def meanwhile():
        server.stalled.wait()
        read.append(whole(open_scene(f"{server.url}/history.tif")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=meanwhile, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            open_scene(f"{server.url}/scene.tif")
    finally:
        signal.signal(signal.SIGINT, before)
    assert server.requests.count("scene.tif") == 1
    np.testing.assert_array_equal(read[0], place.history)


def test_tasks_share_one_opening_and_a_new_one_is_never_stale(server, tifs, place, write_tif):
    def in_a_task(scene):
        return whole(pickle.loads(pickle.dumps(scene)))

    first = open_scene(f"{server.url}/scene.tif")
    in_a_task(first)
    sent = server.sent.total()
    np.testing.assert_array_equal(in_a_task(first), place.scene)
    assert server.sent.total() == sent
    write_tif(tifs.scene, place.truth, compress="deflate")
    np.testing.assert_array_equal(in_a_task(open_scene(f"{server.url}/scene.tif")), place.truth)


@pytest.mark.parametrize(
    ("role", "etags", "compress"),
    [("history", True, None), ("scene", False, None), ("scene", False, "deflate"), ("mask", False, "deflate")],
)
def test_a_rerun_notices_a_change_in_a_corner(server, place, write_tif, etags, compress, role):
    def run(token):
        scene, history, mask = (f"{server.url}/{name}.tif?sig={token}" for name in ("scene", "history", "mask"))
        return fill_file(scene, history, mask, server.folder / "out.tif", **QUICK).status

    server.etags = etags
    for name in ("scene", "history", "mask"):
        write_tif(server.folder / f"{name}.tif", getattr(place, name), compress=compress)
    assert [run(1), run(2)] == ["filled", "skipped"]
    changed = getattr(place, role).copy()
    changed[..., :6, :6] = ~changed[..., :6, :6] if role == "mask" else 777
    write_tif(server.folder / f"{role}.tif", changed, compress=compress)
    with pytest.raises(OutputError, match=role[:-1]):
        run(3)


@pytest.mark.parametrize(("number", "answered"), [(signal.SIGINT, 0), (signal.SIGTERM, 2)])
def test_the_command_fills_the_other_scenes_during_a_stall_and_obeys_a_signal(server, tifs, number, answered):
    server.faults["truth.tif"], out = [None] * answered + ["stall"] * 9, server.folder / "out"
    words = [f"{server.url}/truth.tif", tifs.scene, "--history", tifs.history, "--mask", tifs.mask, "-o", out]
    words += ["--method=linear", "--no-clouds", "--workers=2"]
    patient = os.environ | {"GDAL_HTTP_LOW_SPEED_TIME": "3600"}
    with subprocess.Popen([sys.executable, "-m", "msi_fill", *words], env=patient, stderr=subprocess.PIPE) as run:
        try:
            assert server.stalled.wait(120)
            for _ in range(600):
                time.sleep(0 if (out / "scene_filled.tif").exists() else 0.1)
            run.send_signal(number)
            assert run.wait(30) == 130 and b"Traceback" not in run.stderr.read()
        finally:
            run.kill()
    assert sorted(os.listdir(out)) == ["scene_filled.quality.tif", "scene_filled.tif"]


def test_an_area_fetches_only_its_blocks_and_each_once(server, place, write_tif):
    layout = {"driver": "COG", "blocksize": 256, "compress": "none", "overviews": "none"}
    for name in ("scene", "history"):
        write_tif(server.folder / f"{name}.tif", np.tile(getattr(place, name)[3], (48, 48)), **layout)
    mask = write_tif(server.folder / "mask.tif", place.mask, transform=TRANSFORM @ Affine.translation(2304, 2304))
    (west, north), (east, south) = TRANSFORM @ (2304, 2304), TRANSFORM @ (2504, 2504)
    scene, history = f"{server.url}/scene.tif", f"{server.url}/history.tif"
    fill_file(scene, history, mask, server.folder / "out.tif", aoi=(west, south, east, north), **QUICK)
    assert 0 < server.sent["scene.tif"] == server.sent["history.tif"] < 9.9 * 2 * 256**2  # nine blocks of 324


def test_a_name_that_is_not_utf8_fails_alone(tifs, tmp_path):
    try:
        (odd := tmp_path / os.fsdecode(b"caf\xe9.tif")).write_bytes(tifs.scene.read_bytes())
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    failed, filled = fill_files([odd, tifs.scene], tifs.history, tifs.mask, tmp_path / "out", **QUICK)
    assert (failed.status, filled.status) == ("failed", "filled")
    assert b"caf%E9.tif has a path that isn't UTF-8" in "".join(failed.lines()).encode()
