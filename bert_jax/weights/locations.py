"""Where the files of a source are. Imports no JAX, so that `prepare` starts at once."""

import logging
import re

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.files import FILES, read_tokenizer
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer

WEIGHTS_FILE = "model.safetensors"

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_tokenizer(name: paths.PathLike, lowercase: bool | None = None) -> Tokenizer:
    """The tokenizer of a source, of a vocabulary file, or of any folder that has one."""
    place = locate(split_step(str(name))[0], weights=False)
    return read_tokenizer(
        place.parent if ".ckpt" in place.name and not place.is_dir() else place, lowercase
    )


def settled(name: str) -> str:
    """The name in a form that means the same from any folder."""
    is_path = name and paths.absolute(split_step(name)[0]).exists()
    return str(paths.absolute(name)) if is_path else name


def split_step(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)@(\d+)", name)
    if match and not paths.absolute(name).exists():
        return match[1], int(match[2])
    return name, None


def locate(name: str, weights: bool) -> epath.Path:
    """A path as it is, or the folder of a Hub model in the local cache."""
    # A TensorFlow checkpoint is named by the start of its files' names.
    if (path := paths.absolute(name)).exists() or paths.absolute(f"{name}.index").exists():
        return path
    if name.endswith(".txt") or not _HUB_ID.fullmatch(name):
        raise UserError(f"{path} does not exist. Check the path.")
    import huggingface_hub

    wanted = ["config.json", SETTINGS_FILE, *FILES]
    if weights:
        wanted += [WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "model-*-of-*.safetensors"]
        wanted += ["modules.json", "sentence_bert_config.json", "*_Pooling/config.json"]
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=wanted)
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}). "
            "Check the spelling and the network."
        ) from None
    return epath.Path(folder)
