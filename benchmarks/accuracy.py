"""Accuracy, speed and honesty of `internal` and `linear` on real cases."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import rasterio
from cases import Case, hide_and_fill, read, write
from rasterio.fill import fillnodata
from scipy.stats import gmean, spearmanr

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
method_option = click.option("--method", type=click.Choice(["internal", "linear"]), default="internal")


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("folder", type=FOLDER)
@click.option("--method", "methods", multiple=True, default=["linear", "internal"])
def calibration(folder, methods):
    """Time against GDAL's FillNodata, and how well error90 and the self-check tell the true errors."""
    cases, gdal = Case.all_in(folder), 0.0
    for case in cases:
        bands, clear = read(case.truth), ~case.hidden[0]
        start = time.perf_counter()
        for band in bands:
            fillnodata(band, clear.astype(np.uint8), max_search_distance=2000)
        gdal += time.perf_counter() - start
    click.echo(f"FillNodata: {gdal:.1f} s")
    for method in methods:
        rows = []
        click.echo(f"\n{method:22}   RMSE  within  Spearman  self-check/true  seconds")
        for case in cases:
            trial = case.fill(method=method, no_clouds=True)
            ranking = spearmanr(trial.errors[trial.gap], trial.error90[trial.gap]).statistic
            rows.append(
                (trial.rmse, trial.within_bound(), ranking, trial.summary.self_check.rmse / trial.rmse, trial.seconds)
            )
            click.echo("{:22}{:7.1f}{:8.3f}{:10.3f}{:17.2f}{:9.2f}".format(case.folder.name, *rows[-1]))
        rmse, within, ranking, ratio, seconds = np.transpose(rows)
        click.echo(
            f"RMSE {gmean(rmse):.1f}; within error90 {within.mean():.3f} (least {within.min():.3f}); "
            f"Spearman {ranking.mean():.3f}; self-check within 30% on {(abs(ratio - 1) <= 0.3).sum()} of {len(rows)}; "
            f"{seconds.sum():.1f} s, {seconds.sum() / gdal:.2f} times FillNodata"
        )


@main.command()
@click.argument("folder", type=FOLDER)
@method_option
def windows(folder, method):
    """One case in whole and in 256-pixel windows, under its own mask and under a 500-pixel hole."""
    case = Case(folder)
    rows, columns = np.indices(case.hidden.shape[1:]) - np.array(case.hidden.shape[1:])[:, None, None] / 2 + 0.5
    for name, hidden in (("own mask", case.hidden), ("hole", np.maximum(abs(rows), abs(columns))[None] < 250)):
        for window in (1024, 256):
            trial = hide_and_fill(case.truth, case.histories, hidden, method=method, window=window)
            click.echo(f"{name}, windows of {window}: RMSE {trial.rmse:.1f}, {trial.within_bound():.1%} within error90")


@main.command()
@click.argument("folders", type=FOLDER, nargs=-1)
@method_option
def dates(folders, method):
    """RMSE with the first one, two, ... histories, and with a date of noise before them all."""
    for case in map(Case, folders):
        choices = [case.histories[: count + 1] for count in range(len(case.histories))]
        with tempfile.TemporaryDirectory() as name:
            noise = np.random.default_rng(0).integers(1, 4000, read(case.truth).shape, np.uint16)
            choices.append([write(Path(name, "noise.tif"), noise, case.truth), *case.histories])
            found = np.array([hide_and_fill(case.truth, some, case.hidden, method=method).rmse for some in choices])
        harm = (found / np.minimum.accumulate(found)).max() - 1
        click.echo(f"{case.folder.name}: {' '.join(f'{value:.1f}' for value in found)}; worst harm {harm:.1%}")


@main.command()
@click.argument("after", type=FILE)
@click.argument("before", type=FILE)
@method_option
def burn(after, before, method):
    """Hide each half of a burn scar in turn. Burned means that the normalised burn ratio fell by 0.27."""

    def ratio(path):
        with rasterio.open(path) as file:
            nir, swir = (file.read(file.descriptions.index(name) + 1) for name in ("B8", "B12"))
        return (nir - swir) / (nir + swir + 1e-9)

    burned = ratio(before) - ratio(after) > 0.27
    places = np.indices(burned.shape)
    spans = np.percentile(places[:, burned], [2, 50, 98], axis=1)[..., None, None]
    around = ((places >= spans[0] - 5) & (places <= spans[2] + 5)).all(axis=0)
    halves = *(places < spans[1]), *(places > spans[1])
    for name, half in zip(("north", "west", "south", "east"), halves, strict=True):
        trial = hide_and_fill(after, [before], (half & around)[None], method=method)
        warned = any("change" in warning for warning in trial.summary.warnings)
        click.echo(f"{name}: {trial.within_bound(burned):.0%} of the burned pixels within error90; warned: {warned}")


if __name__ == "__main__":
    main()
