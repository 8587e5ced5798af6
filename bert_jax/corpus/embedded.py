"""The corpus that needs no download: the English in Python's own documentation."""

import ast
import logging
import pathlib
import re
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator

from etils import epath

from bert_jax import paths
from bert_jax.corpus.cleaning import split_sentences
from bert_jax.corpus.documents import Sentences
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data.manifest import MANIFEST_FILE
from bert_jax.text.learn import learn_wordpiece
from bert_jax.text.tokenizer import Tokenizer

VOCAB_SIZE = 2048
RECIPE = Recipe(max_lengths=(64,), dupe_factor=10, held_out=0.05)

_log = logging.getLogger(__name__)
_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_WORD = re.compile(r"\(?[A-Za-z][a-z’'-]*[.,;:)]*")


def embedded_records(tokenizer: Tokenizer | None = None, recipe: Recipe = RECIPE) -> epath.Path:
    """The folder of the corpus's records, made on first use. No tokenizer means: learn one."""
    suffix = f"_{tokenizer.fingerprint[:8]}" if tokenizer else ""
    suffix += {"nsp": "", "sop": "_order", "": "_single"}[recipe.pairs]
    folder = paths.root() / "records" / f"python_docs{suffix}"
    if not (folder / MANIFEST_FILE).exists():
        documents = ["\n".join(document) for document in python_documents()]
        size = sum(map(len, documents)) / 1e6
        _log.info("Found %.1f MB of English in Python's documentation and docstrings.", size)
        if tokenizer is None:
            _log.info("Learning a vocabulary of %d pieces.", VOCAB_SIZE)
            tokenizer = learn_wordpiece(documents, VOCAB_SIZE)
        _log.info("Preparing records in %s", folder)
        with tempfile.TemporaryDirectory() as scratch:
            text = pathlib.Path(scratch, "python_docs.txt")
            text.write_text("\n\n".join(documents), encoding="utf-8", errors="replace")
            prepare([text], tokenizer, folder, recipe)
    return folder


def has_made(folder: str) -> bool:
    return folder.startswith(str(paths.root() / "records" / "python_docs"))


def python_documents() -> Iterator[Sentences]:
    """One document for each help topic and each module of the standard library.

    A sentence appears once, so that the held-out text is not also training text.
    """
    seen: set[str] = set()
    for text in _texts():
        paragraphs = [block.split() for block in re.split(r"\n\s*\n", text) if "\0" not in block]
        prose = [
            " ".join(words)
            for words in paragraphs
            if len(words) > 3 and sum(bool(_WORD.fullmatch(w)) for w in words) > 0.7 * len(words)
        ]
        document = [s for s in dict.fromkeys(split_sentences(prose)) if s not in seen]
        seen.update(document)
        if len(document) > 1:
            yield document


def _texts() -> Iterator[str]:
    from pydoc_data import topics

    yield from topics.topics.values()
    library = pathlib.Path(sysconfig.get_path("stdlib"))
    entries = [entry for entry in sorted(library.iterdir()) if entry.name not in _NOT_PROSE]
    for file in (f for entry in entries for f in [entry, *sorted(entry.rglob("*.py"))]):
        if file.suffix != ".py" or _NOT_PROSE & set(file.relative_to(library).parts):
            continue
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        holders = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
        docstrings = [ast.get_docstring(n) for n in ast.walk(tree) if isinstance(n, holders)]
        yield "\n\n".join(filter(None, docstrings))
