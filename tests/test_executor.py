"""Threads and a real cluster on the loopback address."""

import os
import signal
import socket
import threading
import zlib

import pytest
import rasterio
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info, threadpool_limits

from msi_fill.api import fill_file, fill_files
from msi_fill.demo import landscape
from msi_fill.engine import executor
from msi_fill.engine.executor import Executor
from msi_fill.errors import MsiFillError
from msi_fill.output.geotiff import Writer

QUICK = {"method": "linear", "no_clouds": True, "quiet": True, "window": 16}
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
}


@pytest.fixture(scope="module")
def place():
    return landscape(48)


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK) as cluster:
        yield cluster


def pixels(outcome):
    with rasterio.open(outcome.output) as image, rasterio.open(outcome.quality) as quality:
        return zlib.crc32(image.read()), zlib.crc32(quality.read())


def fill(tifs, name, **options):
    return pixels(fill_file(tifs.scene, tifs.history, tifs.mask, tifs.scene.with_name(name), **QUICK | options))


def test_results_come_in_order_with_few_tasks_under_way():
    started = []
    with Executor(2) as threads:
        for expected, result in enumerate(threads.map(lambda number: started.append(number) or number, range(40))):
            assert result == expected and len(started) <= expected + 5
    assert expected == 39


def test_two_workers_work_at_once_and_a_lone_heavy_task_runs_in_the_calling_thread():
    meeting = threading.Barrier(2)
    with Executor(2) as threads:
        assert sorted(threads.map(meeting.wait, [60, 60])) == [0, 1]
        assert list(threads.map(lambda _: threading.get_ident(), [0], at_once=1)) == [threading.get_ident()]


def test_blas_has_one_thread_in_a_task_and_gets_its_threads_back():
    def counts(_=None):
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with Executor(2) as threads:
            assert threads.call(counts, None) == {1}
        assert 2 in counts()


@pytest.mark.parametrize(
    "method", [{}, {"method": "internal", "set": {"internal.steps": 20}}], ids=["linear", "internal"]
)
def test_one_worker_two_and_a_cluster_give_the_same_pixels(tifs, cluster, method):
    one = fill(tifs, "one.tif", workers=1, **method)
    assert fill(tifs, "two.tif", workers=2, **method) == one
    assert fill(tifs, "cluster.tif", scheduler=cluster.scheduler_address, **method) == one


def test_a_batch_runs_on_a_cluster_whose_workers_are_in_another_folder(tifs, cluster, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    scenes = ["scene.tif", "truth.tif"]
    outcomes = list(fill_files(scenes, "history.tif", "mask.tif", "out", scheduler=cluster.scheduler_address, **QUICK))
    assert [pixels(outcome) for outcome in outcomes] == [fill(tifs, "local.tif")] * 2  # they differ only in the gaps


def test_a_run_outlives_its_workers(tifs, cluster, monkeypatch):
    expected = fill(tifs, "local.tif")
    with Client(cluster, set_as_default=False) as client:
        victims = list(client.run(os.getpid).values())
    add = Writer.add

    def kill_and_add(writer, filled):
        while victims:  # both, so that the learned model is lost as well
            os.kill(victims.pop(), signal.SIGKILL)
        add(writer, filled)

    monkeypatch.setattr(Writer, "add", kill_and_add)
    assert fill(tifs, "cluster.tif", scheduler=cluster.scheduler_address) == expected
    assert not victims and not list(tifs.scene.parent.glob(".*"))


def test_a_lost_scheduler_is_one_line(tifs, monkeypatch):
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **LOOPBACK) as doomed:
        monkeypatch.setattr(Writer, "add", lambda *_: doomed.close())
        with pytest.raises(MsiFillError, match="lost the Dask scheduler"):
            fill(tifs, "out.tif", scheduler=doomed.scheduler_address)
    assert not list(tifs.scene.parent.glob("*out*"))


def test_no_scheduler_is_one_line(tifs, monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(MsiFillError, match="no Dask scheduler answers"):
            fill(tifs, "out.tif", scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")
