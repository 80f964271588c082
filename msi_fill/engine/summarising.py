"""What a run tells its user: how long it will take, and afterwards what it did."""

from datetime import timedelta
from itertools import compress

from msi_fill.core.result import Summary
from msi_fill.core.scene import Scene
from msi_fill.engine.learning import Knowledge
from msi_fill.engine.lineup import UNRELATED, Lineup
from msi_fill.engine.order import Order
from msi_fill.engine.survey import Survey

WORTH_A_NOTICE = 60  # seconds


def time_notice(order: Order, scene: Scene) -> str | None:
    windows = order.output.tiles(order.window)
    shape = windows[0].moved(order.method.halo, order.method.halo).grown(order.method.halo).shape
    largest = min(shape[0], order.area.shape[0]), min(shape[1], order.area.shape[1])
    learn, fill = order.method.seconds(largest, len(scene.spectral), order.context) or (0, 0)
    seconds = learn + fill * len(windows)
    if seconds < WORTH_A_NOTICE:
        return None
    where = f", if all {len(windows)} windows have gaps" if len(windows) > 1 else ""
    return (
        f"{order.name}: --method {order.options.method} should take about {timedelta(seconds=round(seconds))} "
        f"(h:mm:ss){where}. The default, --method internal, takes seconds for a district and minutes for a tile."
    )


def summarise(order: Order, lineup: Lineup, survey: Survey, knowledge: Knowledge) -> Summary:
    guides = list(lineup.guides.values())
    return Summary(
        scene=order.name,
        method=order.options.method,
        settings=order.settings,
        seed=order.options.seed,
        histories=[guide.name for guide in guides],
        dropped=lineup.dropped,
        radiometry={date.name: date.radiometry.note for date in (lineup.scene, *guides)},
        shifts={guide.name: (-guide.shift[0], -guide.shift[1]) for guide in guides},
        self_check=knowledge.self_check,
        warnings=_warnings(order, lineup, knowledge),
        tags=knowledge.tags,
        refusal=knowledge.refusal,
    )


def _warnings(order: Order, lineup: Lineup, knowledge: Knowledge) -> list[str]:
    found = []
    if order.wants_scene_clouds and lineup.scene.evidence is None:
        found.append("only nodata was filled: clouds can't be looked for in these bands; see --bands and --mask")
    used = [guide.name for guide in lineup.guides.values()]
    if unscreened := [name for name in order.unscreened if name in used]:
        found.append(f"clouds can't be looked for in the bands of {', '.join(unscreened)}")
    if not used and UNRELATED in lineup.dropped.values():
        found.append("no history matches the scene, so it was filled from itself alone")
    if dead := list(compress(order.spectral_names, ~knowledge.live)):
        found.append(f"{', '.join(dead)} has no usable pixel to learn from, and was not filled")
    if knowledge.model and not knowledge.errors:
        why = "too few clear pixels" if order.method.quick else f"{order.options.method} is too slow"
        found.append(f"error90 is NaN and there is no self-check: {why} to calibrate")
    if knowledge.errors and knowledge.errors.change_touches_gap:
        found.append("change on the ground touches a gap; how far it runs under the gap can't be seen")
    return found
