"""Random diffusion models, saved in the hub's folder layout."""

import string
import warnings
from functools import cache

import pytest
import torch

TINY = {
    "unet": {
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "cross_attention_dim": 16,
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    },
    "up": {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")},
    "controlnet": {"conditioning_embedding_out_channels": (4, 4, 8, 8)},
    "vae": {"block_out_channels": (4, 4, 8, 8), "norm_num_groups": 2},
    "text": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}
FULL = {
    "unet": {"cross_attention_dim": 768},
    "up": {},
    "controlnet": {},
    "vae": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
    "text": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12},
}


def networks(size):
    from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return {
        "unet": UNet2DConditionModel(sample_size=64, in_channels=9, **size["unet"], **size["up"]),
        "controlnet": ControlNetModel(**size["unet"], **size["controlnet"]),
        "vae": AutoencoderKL(**blocks, **size["vae"]),
        "text_encoder": CLIPTextModel(CLIPTextConfig(**size["text"])),
    }


def save_models(folder, size=TINY):
    """Returns the settings that name them."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
        from controlnet_aux.hed import ControlNetHED_Apache2
        from diffusers import PNDMScheduler, StableDiffusionInpaintPipeline
        from transformers import CLIPTokenizer

        torch.manual_seed(0)
        parts = networks(size)
        controlnet = parts.pop("controlnet")
        for name, weight in controlnet.named_parameters():
            # A new ControlNet's outputs are zeroed, and its default weights all but lose the edges.
            if name.startswith("controlnet_") and weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight)
        controlnet.save_pretrained(folder / "controlnet")

        words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
        vocabulary = {word: index for index, word in enumerate(["<|startoftext|>", "<|endoftext|>", *words])}
        schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
        StableDiffusionInpaintPipeline(
            **parts,
            tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
            scheduler=PNDMScheduler(**schedule, skip_prk_steps=True),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ).save_pretrained(folder / "model")

        (folder / "hed").mkdir()
        torch.save(ControlNetHED_Apache2().state_dict(), folder / "hed" / "ControlNetHED.pth")
    return {name: str(folder / name) for name in ("model", "controlnet", "hed")}


@cache
def _saved_once(base):
    return save_models(base / "tiny-diffusion")


@pytest.fixture
def tiny_models(tmp_path_factory, offline_hub):
    return _saved_once(tmp_path_factory.getbasetemp())


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """An empty cache of the hub, and no network."""
    constants = pytest.importorskip("huggingface_hub.constants")
    pytest.importorskip("diffusers")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"
