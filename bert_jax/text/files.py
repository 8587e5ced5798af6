"""Reads whichever tokenizer a file or a folder has."""

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.subwords import JSON_FILE, Subwords
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.text.wordpiece import VOCAB_FILE, read_wordpiece

FILES = (VOCAB_FILE, JSON_FILE)

_OLDER_FILES = ("merges.txt", "spiece.model", "sentencepiece.bpe.model")


def has_tokenizer(folder: epath.Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def read_tokenizer(path: epath.Path, lowercase: bool | None = None) -> Tokenizer:
    """`lowercase` overrides the casing of a WordPiece vocabulary."""
    if path.name == JSON_FILE:
        path = path.parent
    if not path.is_dir() or (path / VOCAB_FILE).exists():
        return read_wordpiece(path, lowercase)
    file = path / JSON_FILE
    if not file.exists() and (older := [n for n in _OLDER_FILES if (path / n).exists()]):
        raise UserError(
            f"{path} has {older[0]} and no {JSON_FILE}. Load the tokenizer in transformers, and "
            "write it again with save_pretrained."
        )
    model = paths.read_json(file).get("model", {}) if file.exists() else {}
    # The earliest files do not name their type.
    if not ("merges" in model or isinstance(model.get("vocab"), list)):
        return read_wordpiece(path, lowercase)
    if lowercase is not None:
        raise UserError(f"{file} sets its own casing. Leave out lowercase.")
    try:
        return Subwords(file.read_bytes().decode("utf-8-sig"))
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    except Exception as error:  # The backend raises the plain kind.
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None
