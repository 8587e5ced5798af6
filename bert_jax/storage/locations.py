"""Where the files of a source are. Imports no JAX, so that `prepare` starts at once."""

import re

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.storage import hub
from bert_jax.text.files import FILES, OLDER_FILES, read_tokenizer
from bert_jax.text.settings import ADDED_FILE, SPECIAL_FILE
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer

WEIGHTS_FILE, TORCH_FILE = "model.safetensors", "pytorch_model.bin"


def open_tokenizer(name: paths.PathLike, lowercase: bool | None = None) -> Tokenizer:
    """The tokenizer of a source, of a vocabulary file, or of any folder that has one."""
    place = locate(split_step(str(name))[0], weights=False)
    return read_tokenizer(
        place.parent if ".ckpt" in place.name and not place.is_dir() else place, lowercase
    )


def settled(name: str) -> str:
    """The name in a form that means the same from any folder."""
    return str(paths.absolute(name)) if is_path(name) else name


def is_path(name: str) -> bool:
    """Whether the source is a file or a folder that is there, as opposed to a Hub id."""
    return bool(name) and paths.absolute(split_step(name)[0]).exists()


def split_step(name: str) -> tuple[str, int | None]:
    """Splits `WORKDIR@STEP`. After a folder that is not there, digits may be a Hub revision."""
    match = re.fullmatch(r"(.+)@(\d+)", name)
    if match and not paths.absolute(name).exists() and paths.absolute(match[1]).exists():
        return match[1], int(match[2])
    return name, None


def locate(name: str, weights: bool) -> epath.Path:
    """A path as it is, or the folder of a Hub model in the local cache."""
    # A TensorFlow checkpoint is named by the start of its files' names.
    if (path := paths.absolute(name)).exists() or paths.absolute(f"{name}.index").exists():
        return path
    if (folder := name.rpartition("@")[0]) and paths.absolute(folder).is_dir():
        raise UserError(
            f"{folder} is a folder here, so what follows the @ in {name} must be the number of a "
            "step. Give one, or leave out the @."
        )
    if not hub.could_be_model(name):
        raise UserError(f"{path} does not exist. Check the path.")
    wanted = ["config.json", SETTINGS_FILE, SPECIAL_FILE, ADDED_FILE, *FILES, *OLDER_FILES]
    if not weights:
        return hub.download(name, wanted)
    wanted += ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
    wanted += ["adapter_config.json", "[0-9]_*/config.json"]
    wanted += [f"[0-9]_*/{WEIGHTS_FILE}", f"[0-9]_Dense/{TORCH_FILE}"]
    forms = (
        [WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "model-*-of-*.safetensors"],
        [TORCH_FILE, f"{TORCH_FILE}.index.json", "pytorch_model-*-of-*.bin"],
    )
    return hub.download(name, wanted, forms)
