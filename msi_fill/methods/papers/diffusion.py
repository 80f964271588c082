"""Stage one by StableDiffusion inpainting, plain or steered by the edges of another date."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from scipy.ndimage import distance_transform_edt

from msi_fill.core.patch import Patch
from msi_fill.errors import InputError
from msi_fill.methods.base import Context, Estimate, Learned, Model, Roles, Sample, SlowMethod
from msi_fill.methods.papers import checks, weights
from msi_fill.methods.papers.images import rgb_history, white_point

if TYPE_CHECKING:
    from msi_fill.methods.papers.diffusion_pipeline import Painter

GREY = 0.5  # what the model knows as a blank


@dataclass(frozen=True)
class SdInpaint(SlowMethod):
    mask_content: Literal["history", "blank"] = field(
        default="history", metadata={"help": "what the model sees under the mask"}
    )
    prompt: str = field(default="a cloud-free satellite image", metadata={"help": "what to paint"})
    negative_prompt: str = field(default="", metadata={"help": "what not to paint; needs guidance above 1"})
    guidance: float = field(default=1.0, metadata={"help": "text guidance scale; every value up to 1 acts as 1"})
    steps: int = field(default=20, metadata={"help": "UniPC sampling steps"})
    enlarge: int = field(default=2, metadata={"help": "how many times larger the model sees each window"})
    model: str = field(
        default="stable-diffusion-v1-5/stable-diffusion-inpainting",
        metadata={"help": "the inpainting model: a hub id or a folder", "model": True},
    )
    precision: Literal["float32", "float16", "bfloat16"] = field(
        default="float32", metadata={"help": "the others halve the memory, and coarsen the values"}
    )
    offload: bool = field(default=False, metadata={"help": "keep each model on the GPU only while it runs"})
    save_stages: bool = field(default=False, metadata={"help": "also write stage one's RGB, and any edge map"})

    stage: ClassVar[str] = "sd-inpaint"

    def __post_init__(self) -> None:
        checks.installed(self.stage, "diffusion")
        checks.positive(self.stage, steps=self.steps, enlarge=self.enlarge)
        checks.at_most(self.stage, 4, enlarge=self.enlarge)
        checks.at_most(self.stage, 999, steps=self.steps)
        checks.at_least(self.stage, 0, guidance=self.guidance)

    @property
    def uses_history(self) -> bool:
        return self.mask_content == "history"

    def sources(self) -> dict[str, str]:
        """Where each model is, by the name of its setting."""
        return {"model": self.model}

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        weights.check(self.stage, self.sources())

    def painter(self, context: Context) -> "Painter":
        with weights.importing(self.stage):
            from msi_fill.methods.papers.diffusion_pipeline import load
        return load(self.stage, tuple(self.sources().items()), context.device, self.precision, self.offload)

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        return 0, self.painter(context).seconds(shape, self)

    def learn(self, sample: Sample, context: Context) -> Learned:
        white = white_point([patch.scene for patch in sample.patches])
        return Learned(DiffusionModel(self, context, white), tags=self.painter(context).tags)

    def edges(self, patch: Patch, context: Context) -> np.ndarray | None:
        return None


@dataclass(frozen=True)
class EdgeGuided(SdInpaint):
    guidance: float = field(default=7.5, metadata={"help": "text guidance scale; every value up to 1 acts as 1"})
    edge_scale: float = field(default=0.5, metadata={"help": "the weight of the edges"})
    edge_source: str | None = field(
        default=None, metadata={"help": "a raster or picture to take edges from, not the history", "raster": True}
    )
    controlnet: str = field(
        default="lllyasviel/sd-controlnet-hed", metadata={"help": "the ControlNet: a hub id or a folder", "model": True}
    )
    hed: str = field(
        default="lllyasviel/Annotators",
        metadata={"help": "the edge detector: a hub id, or a folder with ControlNetHED.pth", "model": True},
    )

    stage: ClassVar[str] = "edge-guided"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(self.stage, 0, edge_scale=self.edge_scale)

    @property
    def uses_history(self) -> bool:
        return super().uses_history or not self.edge_source

    def sources(self) -> dict[str, str]:
        return super().sources() | {"controlnet": self.controlnet, "hed": self.hed}

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        if not guide_roles and not self.edge_source:
            raise InputError(
                "edge-guided takes its edges from another date: give --history or "
                "--set edge-guided.edge_source=PATH, or use --method sd-inpaint"
            )
        super().check(roles, guide_roles)

    def edges(self, patch: Patch, context: Context) -> np.ndarray:
        source = rgb_history([patch.rasters["edge_source"]] if self.edge_source else patch.guides)
        if source is None or not source.seen.any():
            return np.zeros(patch.scene.values.shape[1:], np.float32)
        # The rim of a hole in the source is no edge on the ground.
        rows, columns = distance_transform_edt(~source.seen, return_distances=False, return_indices=True)
        picture = np.clip(source.values[:, rows, columns] / white_point([source]), 0, 1)
        return self.painter(context).detect_edges(picture, self.enlarge) * source.seen


@dataclass(frozen=True)
class DiffusionModel(Model):
    """Holds no weights, so that it is cheap to send to a worker. Each process loads them once."""

    settings: SdInpaint
    context: Context
    white: float

    def fill(self, patch: Patch) -> Estimate:
        settings, scene = self.settings, patch.scene
        history = rgb_history(patch.guides) if settings.mask_content == "history" else None
        under = GREY if history is None else np.where(history.known, history.values / self.white, GREY)
        content = np.clip(np.where(scene.known, scene.values / self.white, under), 0, 1)
        edges = settings.edges(patch, self.context)
        values = scene.values
        if not scene.known.all():
            painter = settings.painter(self.context)
            # Both methods draw the same noise, so that they can be compared.
            rng = self.context.rng("diffusion", tuple(map(int, patch.window)))
            painted = painter.paint(content, ~scene.seen, history is None, edges, settings, rng, self.context.quiet)
            values = np.where(scene.known, values, painted * self.white)
        layers = {"rgb": values} | ({} if edges is None else {"edges": edges[None]})
        return Estimate(values, layers=layers if settings.save_stages else {})
