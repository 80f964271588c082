"""Stage one by StableDiffusion inpainting, plain or steered by the edges of another date; and finding its weights."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from scipy.ndimage import distance_transform_edt

from msi_fill.core.patch import Patch
from msi_fill.errors import InputError, MsiFillError
from msi_fill.methods.base import Context, Estimate, Learned, Model, Roles, Sample, SlowMethod
from msi_fill.methods.papers import at_least, at_most, installed, positive, rgb_history, white_point

if TYPE_CHECKING:
    from msi_fill.methods.papers.diffusion_pipeline import Painter

GREY = 0.5  # what the model knows as a blank
INSTALL = "pip install 'msi-fill[diffusion]'"
# For each setting that names a model, the file that its folder must hold.
KEY_FILES = {"model": "model_index.json", "controlnet": "config.json", "hed": "ControlNetHED.pth"}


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
        installed(self.stage, "diffusion")
        positive(self.stage, steps=self.steps, enlarge=self.enlarge)
        at_most(self.stage, 4, enlarge=self.enlarge)
        at_most(self.stage, 999, steps=self.steps)
        at_least(self.stage, 0, guidance=self.guidance)

    @property
    def uses_history(self) -> bool:
        return self.mask_content == "history"

    def sources(self) -> dict[str, str]:
        """Where each model is, by the name of its setting."""
        return {"model": self.model}

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        _check_folders(self.stage, self.sources())

    def painter(self, context: Context) -> "Painter":
        with importing(self.stage):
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
        at_least(self.stage, 0, edge_scale=self.edge_scale)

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


def _check_folders(stage: str, sources: Mapping[str, str]) -> None:
    """What can be told without importing or downloading anything."""
    for key, source in sources.items():
        folder = _folder(source)
        if folder and not (folder / KEY_FILES[key]).is_file():
            raise InputError(
                f"{stage}.{key}: there is no {KEY_FILES[key]} in {source}; "
                "give the folder that the model was downloaded to, or its hub id"
            )


def locate(key: str, source: str) -> tuple[str, str | None]:
    """What to load, and for a hub id the commit to load it at."""
    from huggingface_hub import hf_hub_download

    if folder := _folder(source):
        return str(folder), None
    return source, Path(hf_hub_download(source, KEY_FILES[key])).parent.name


def _folder(source: str) -> Path | None:
    """None for a hub id: OWNER/NAME, where OWNER is no folder here. So a mistyped path isn't sent to the hub."""
    path = Path(source).expanduser()
    return None if len(path.parts) == 2 and not source.startswith(".") and not path.parent.exists() else path


@contextmanager
def importing(stage: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ImportError, RuntimeError) as error:  # a torchvision built for another torch gives the second
        raise InputError(f"{stage} can't import its libraries ({_gist(error)}); in a new venv, {INSTALL}") from error


@contextmanager
def loading(stage: str, key: str, source: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (MsiFillError, MemoryError):
        raise
    except Exception as error:  # the hub client, pickle, safetensors and torch each have their own
        if _folder(source):
            raise InputError(f"can't load {source} ({_gist(error)}); download it again") from error
        wanted = f"{source} {KEY_FILES[key]}" if key == "hed" else source  # its repository holds many other models
        raise InputError(
            f"can't get {source} from the hub or its cache ({type(error).__name__}); where the hub can be reached, "
            f"run `hf download {wanted} --local-dir FOLDER`, then pass --set {stage}.{key}=FOLDER"
        ) from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split()).split(". ")[0][:160] or type(error).__name__
