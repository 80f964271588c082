"""The diffusion models: loading them once, and running them on arrays of any size."""

import logging
import threading
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import numpy as np
import torch
import transformers
from torch.nn import functional

from msi_fill.errors import FitError, InputError, UsageError
from msi_fill.methods.papers import fitting, padded
from msi_fill.methods.papers.diffusion import SdInpaint, importing, loading, locate

MULTIPLE = 64  # of the sides, for the edge detector and for the UNet's halvings
TIMING_SIDE = 128


class KeepsContent:
    """The stock pipelines blank the image under the mask before the model sees it. This hands over `content`."""

    content: torch.Tensor

    def prepare_mask_latents(self, mask: torch.Tensor, _blanked: torch.Tensor, *rest: Any, **named: Any) -> Any:
        return super().prepare_mask_latents(mask, self.content, *rest, **named)  # type: ignore[misc]


class PlainPipeline(KeepsContent, diffusers.StableDiffusionInpaintPipeline):
    pass


class EdgePipeline(KeepsContent, diffusers.StableDiffusionControlNetInpaintPipeline):
    pass


class Painter:
    """Images are (band, y, x) in 0..1, on the scene's grid."""

    def __init__(self, pipeline: Any, detector: Any, device: torch.device, tags: dict[str, str]) -> None:
        self.pipeline, self.detector, self.device, self.tags = pipeline, detector, device, tags
        self.lock = threading.Lock()  # the scheduler keeps state during a call

    def detect_edges(self, picture: np.ndarray, enlarge: int) -> np.ndarray:
        large = (_enlarged(picture, enlarge)[0].permute(1, 2, 0) * 255).round().byte().numpy()
        side = min(large.shape[:2])
        edges = self.detector(large, detect_resolution=side, image_resolution=side, output_type="np")
        return _reduced(torch.tensor(edges[None, None, :, :, 0] / 255), enlarge, picture.shape[1:])[0]

    def paint(
        self,
        content: np.ndarray,
        gap: np.ndarray,
        blank: bool,
        edges: np.ndarray | None,
        settings: SdInpaint,
        rng: np.random.Generator,
        quiet: bool,
    ) -> np.ndarray:
        image = _enlarged(content, settings.enlarge)
        # The pipelines sample the mask once a latent cell, which would lose thin gaps.
        cell = self.pipeline.vae_scale_factor
        cells = functional.max_pool2d(_enlarged(gap[None], settings.enlarge, "nearest"), cell)
        mask = functional.interpolate(cells, scale_factor=cell)
        steering = {}
        if edges is not None:
            steering = {
                "control_image": _enlarged(edges[None], settings.enlarge).expand(-1, 3, -1, -1),
                "controlnet_conditioning_scale": float(settings.edge_scale),  # type: ignore[attr-defined]
            }
        with self.lock:
            self.pipeline.content = (2 * image - 1) * (1 - mask if blank else 1)
            self.pipeline.set_progress_bar_config(desc=settings.stage, disable=quiet, leave=False, delay=2)
            painted = self.pipeline(
                prompt=settings.prompt,
                negative_prompt=settings.negative_prompt,
                image=image,
                mask_image=mask,
                height=image.shape[2],
                width=image.shape[3],
                num_inference_steps=settings.steps,
                guidance_scale=settings.guidance,
                generator=fitting.seeded(rng),
                output_type="pt",
                **steering,
            ).images
        if not painted.isfinite().all():
            raise FitError(f"{settings.stage} gave values that are not numbers; use float32 and the paper's scales")
        return _reduced(painted, settings.enlarge, gap.shape)

    def seconds(self, shape: tuple[int, int], settings: SdInpaint) -> float:
        """Times a short and a longer run. On a CPU they are small ones, scaled up by area."""
        pixels = padded(np.zeros(shape, bool), MULTIPLE // settings.enlarge).size * settings.enlarge**2
        side = TIMING_SIDE if self.device.type == "cpu" else MULTIPLE * round(pixels**0.5 / MULTIPLE)
        image = np.ones((3, side, side), np.float32)
        edges = None if self.detector is None else image[0]

        def timed(steps: int) -> float:
            start = time.perf_counter()
            trial = replace(settings, steps=steps, enlarge=1)
            self.paint(image, image[0] > 0, True, edges, trial, np.random.default_rng(0), quiet=True)
            return time.perf_counter() - start

        one, three = min(timed(1), timed(1)), timed(3)
        return (one + max(three - one, 0) / 2 * (settings.steps - 1)) * pixels / side**2


def _enlarged(image: np.ndarray, times: int, mode: str = "bicubic") -> torch.Tensor:
    large = functional.interpolate(torch.tensor(image[None], dtype=torch.float32), scale_factor=times, mode=mode)
    return torch.tensor(padded(large.clamp(0, 1).numpy(), MULTIPLE, mirror=True))


def _reduced(large: torch.Tensor, times: int, shape: tuple[int, ...]) -> np.ndarray:
    return functional.avg_pool2d(large.float().cpu(), times)[0, :, : shape[0], : shape[1]].numpy()


_loading = threading.Lock()


def load(stage: str, sources: tuple[tuple[str, str], ...], device: str, precision: str, offload: bool) -> Painter:
    with _loading:
        return _load(stage, sources, device, precision, offload)


@lru_cache(maxsize=1)
def _load(stage: str, sources: tuple[tuple[str, str], ...], device: str, precision: str, offload: bool) -> Painter:
    on, dtype = fitting.pick_device(device), getattr(torch, precision)
    if offload and on.type == "cpu":
        raise UsageError(f"{stage}.offload moves models on and off a GPU, and this run is on the CPU")
    _hush()
    tags = {"device": str(on), "precision": precision}
    loaded: dict[str, Any] = {}
    for key, source in reversed(sources):  # the inpainting model last, as it is built around the ControlNet
        with loading(stage, key, source):
            name, revision = locate(key, source)
            if key == "hed":
                loaded[key] = _detector(stage, name).to(on)
            elif key == "controlnet":
                loaded[key] = diffusers.ControlNetModel.from_pretrained(name, revision=revision, dtype=dtype)
            else:
                loaded[key] = _pipeline(name, loaded.get("controlnet"), revision=revision, dtype=dtype)
        tags[key] = f"{name}@{revision}" if revision else f"local folder {Path(name).resolve().name}"
    pipeline = loaded["model"]
    if pipeline.unet.config.in_channels != 9:
        raise InputError(f"{stage}.model is no inpainting model: its UNet has no inputs for the mask and its content")
    if offload:
        pipeline.enable_model_cpu_offload(device=on)
    else:
        pipeline.to(on)
    return Painter(pipeline, loaded.get("hed"), on, tags)


def _hush() -> None:
    """The libraries warn of each retry, and of what we choose on purpose, such as having no safety checker."""
    huggingface_hub.logging.set_verbosity_error()
    for library in (diffusers, transformers):
        # What fails is raised. diffusers also logs an error when it finds .bin weights and no safetensors.
        library.utils.logging.set_verbosity(logging.CRITICAL)
        library.utils.logging.disable_progress_bar()


def _detector(stage: str, name: str) -> Any:
    with importing(stage):
        from controlnet_aux import HEDdetector
    return HEDdetector.from_pretrained(name, local_files_only=True)


def _pipeline(name: str, controlnet: Any, **options: Any) -> Any:
    options |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if controlnet is None:
        pipeline = PlainPipeline.from_pretrained(name, **options)
    else:
        pipeline = EdgePipeline.from_pretrained(name, controlnet=controlnet, **options)
    # From the model's own noise schedule: UniPC's default one is wrong for it.
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
    return pipeline
