"""Finding the diffusion libraries and weights, and saying in one line what is missing."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msi_fill.errors import InputError, MsiFillError

INSTALL = "pip install 'msi-fill[diffusion]'"
# For each setting that names a model, the file that its folder must hold.
KEY_FILES = {"model": "model_index.json", "controlnet": "config.json", "hed": "ControlNetHED.pth"}


def check(stage: str, sources: Mapping[str, str]) -> None:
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
