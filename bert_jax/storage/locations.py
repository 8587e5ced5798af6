"""Where the files of a source are. Imports no JAX, so that `prepare` starts at once."""

import re

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.runtime import process
from bert_jax.text.files import FILES, read_tokenizer
from bert_jax.text.settings import ADDED_FILE, SPECIAL_FILE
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
    return str(paths.absolute(name)) if is_path(name) else name


def is_path(name: str) -> bool:
    """Whether the source is a file or a folder that is there, as opposed to a Hub id."""
    return bool(name) and paths.absolute(split_step(name)[0]).exists()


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
    wanted = ["config.json", SETTINGS_FILE, SPECIAL_FILE, ADDED_FILE, *FILES]
    if weights:
        wanted += [WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "model-*-of-*.safetensors"]
        wanted += ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
        wanted += ["[0-9]_*/config.json", f"[0-9]_*/{WEIGHTS_FILE}", "adapter_config.json"]
    try:
        with process.quiet_logger("huggingface_hub"):
            return _download(name, wanted)
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise UserError(
            f"{name} is not a folder here, and could not be downloaded from the Hugging Face Hub "
            f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}). "
            "Check the spelling and the network."
        ) from None


def _download(name: str, wanted: list[str]) -> epath.Path:
    import huggingface_hub as hub

    try:
        return epath.Path(hub.snapshot_download(name, allow_patterns=wanted))
    except hub.errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, hub.errors.HfHubHTTPError):
            raise
    # A mirror of the Hub may list a model's files by branch only, and not by commit.
    files = list(hub.utils.filter_repo_objects(hub.list_repo_files(name), allow_patterns=wanted))
    downloaded = [hub.hf_hub_download(name, file) for file in files]
    return epath.Path(downloaded[0].removesuffix(files[0]))
