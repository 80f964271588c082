"""Whatever stops a run, the inputs are intact, nothing partial has a final name, and a rerun finishes and tidies."""

import errno
import itertools
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio

from msi_fill import cli
from msi_fill.api import fill_file
from msi_fill.demo import landscape
from msi_fill.errors import InputError, OutputError
from msi_fill.output.geotiff import Writer

NAMES = ["scene_filled.quality.tif", "scene_filled.tif"]


@pytest.fixture(scope="module")
def place():
    return landscape(48)


class Case:
    def __init__(self, tifs, folder):
        self.tifs, self.folder = tifs, folder
        self.inputs = {path: path.read_bytes() for path in vars(tifs).values()}
        self.words = [tifs.scene, "--history", tifs.history, "--mask", tifs.mask, "-o", f"{folder}/"]
        self.words = [*map(str, self.words), "--method", "linear", "--no-clouds", "--window", "32", "--quiet"]
        self.fill()
        self.expected = self.pixels()
        shutil.rmtree(folder)
        folder.mkdir()

    def fill(self, **options):
        options |= {"method": "linear", "no_clouds": True, "window": 32, "quiet": True}
        return fill_file(self.tifs.scene, self.tifs.history, self.tifs.mask, f"{self.folder}/", **options)

    def pixels(self):
        found = {}
        for path in self.folder.rglob("*.tif"):
            with rasterio.open(path) as dataset:
                found[path.name] = zlib.crc32(dataset.read())
        return found

    def check_recovery(self):
        assert all(path.read_bytes() == content for path, content in self.inputs.items())
        left = self.pixels()
        assert left.items() <= self.expected.items()
        assert sorted(left) in ([], NAMES[:1], NAMES)
        self.fill()
        assert self.pixels() == self.expected and sorted(os.listdir(self.folder)) == NAMES


@pytest.fixture
def case(tifs, tmp_path):
    return Case(tifs, tmp_path / "out")


def in_a_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["msi_fill.api", "msi_fill.methods.regression", "pytest"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def signal_at_step(words, stop, number):
    """Run the command, which signals itself before its nth step: a window's write or a change to a folder."""
    steps = itertools.count()

    def step():
        if next(steps) == stop:
            os.kill(os.getpid(), number)

    def hook(event, arguments):
        if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and "scene_filled" in str(arguments[0]):
            step()

    add = Writer.add
    Writer.add = lambda writer, filled: (step(), add(writer, filled))
    sys.addaudithook(hook)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["msi-fill", *words]
    cli.main()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_signal_at_every_step(case, number, status):
    for stop in itertools.count():
        if (ended := in_a_process(signal_at_step, case.words, stop, number)) == 0:
            break
        assert ended == status
        if number == signal.SIGINT and not case.pixels():
            assert os.listdir(case.folder) == []
        case.check_recovery()
        for name in NAMES:
            (case.folder / name).unlink()
    assert stop >= 8  # four windows, two names, and making and removing the hidden folder


@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_terminated_overwrite_keeps_the_old_output(case, stop):
    case.fill()
    before = {path: path.read_bytes() for path in case.folder.iterdir()}
    assert in_a_process(signal_at_step, [*case.words, "--overwrite", "--seed=1"], stop, signal.SIGTERM) == 130
    assert {path: path.read_bytes() for path in case.folder.iterdir()} == before


def fill_within(case, limit, threads, logs):
    from msi_fill.output import geotiff

    create = geotiff.GeoTiff
    geotiff.GeoTiff = lambda *arguments, **codec: create(*arguments[:-1], threads, **codec)
    if not logs:
        logging.disable()
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(OutputError, match=os.strerror(errno.EFBIG)):
        case.fill()


@pytest.mark.parametrize(
    ("share", "threads", "logs"), [(0.01, 1, True), (0.5, 2, True), (0.999, 2, True), (0.5, 2, False)]
)
def test_a_disk_that_takes_only_part_of_the_output(case, share, threads, logs):
    size = case.fill().output.stat().st_size
    for name in NAMES:
        (case.folder / name).unlink()
    assert in_a_process(fill_within, case, int(share * size), threads, logs) == 0
    assert os.listdir(case.folder) == []
    case.check_recovery()


def test_a_full_disk(case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10_000))
        with pytest.raises(OutputError, match=os.strerror(errno.ENOSPC)):
            case.fill()
    assert os.listdir(case.folder) == []
    case.check_recovery()


def test_a_read_only_folder_is_refused_but_read_only_inputs_and_home_are_fine(case, tmp_path):
    command = [sys.executable, "-m", "msi_fill", *case.words]
    if os.geteuid() == 0:  # root may write anywhere, until it gives up the right
        if not shutil.which("setpriv"):
            pytest.skip("root needs setpriv to be bound by permissions")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]

    def run(*read_only):
        for path in read_only:
            path.chmod(0o555)
        try:
            return subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
        finally:
            for path in read_only:
                path.chmod(0o755)

    refused = run(case.folder)
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 1 and "can't write" in line and os.listdir(case.folder) == []
    done = run(tmp_path, *case.inputs)
    assert (done.returncode, done.stderr) == (0, "") and case.pixels() == case.expected


@pytest.mark.parametrize("role", ["scene", "history"])
def test_a_corrupt_block_halfway_through_an_input(case, place, write_tif, role):
    path = getattr(case.tifs, role)
    write_tif(path, np.asarray(getattr(place, role)), compress="deflate", tiled=True, blockxsize=32, blockysize=32)
    with rasterio.open(path) as dataset:
        middle = int(dataset.get_tag_item("BLOCK_OFFSET_1_1", "TIFF", 1))
    with path.open("rb+") as file:
        file.seek(middle)
        file.write(bytes(500))
    with pytest.raises(InputError, match=f"{role}.tif .* corrupt"):
        case.fill()
    assert os.listdir(case.folder) == []
    path.write_bytes(case.inputs[path])
    case.check_recovery()


@pytest.mark.parametrize("role", ["scene", "history", "mask"])
def test_an_input_that_changes_in_mid_run(case, place, write_tif, monkeypatch, role):
    path, add = getattr(case.tifs, role), Writer.add

    def change_and_add(writer, filled):
        write_tif(case.folder.parent / "new.tif", getattr(place, role)[..., ::-1]).replace(path)
        add(writer, filled)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{role}.tif changed"):
        patch.setattr(Writer, "add", change_and_add)
        case.fill()
    assert os.listdir(case.folder) == []
