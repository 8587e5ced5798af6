"""The splits of zero-shot transfer: English to train on, and a dev split for each language."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.io.tables import File
from bert_jax.tasks.common.finetuning import opened


def by_split(
    config: ConfigDict,
    read: Callable[[File], Mapping[str, list[Any]]],
    pattern: str,
    example: str,
) -> dict[str, list[Any]]:
    """English is "dev", and so alone picks the best checkpoint. German is "dev_de" or "test_de"."""
    data, found = config.data, collections.defaultdict[str, list[Any]](list)
    if config.mode == "predict":
        raise UserError(f"{config.task} scores labelled files. Use mode=eval and data.dev.")
    if config.mode == "train":
        if not data.train:
            raise UserError("There is no English training file. Set data.train, or mode=eval.")
        for file in opened(config, paths.find_files(data.train)):
            found["train"] += [item for items in read(file).values() for item in items]

    files = paths.find_files(data.dev or data.dir) if data.dev or data.dir else []
    files = [file for file in files if data.dev or re.search(pattern, file.name.lower())]
    by_language = _by_language(opened(config, files), read)
    tests = _by_language(opened(config, paths.find_files(data.test) if data.test else []), read)
    if not (by_language or tests):
        raise UserError(
            f"There is no file named like {example} in {data.dir or 'data.dir'}. Set data.dir to "
            "their folder, or name some with data.dev."
        )
    for language in re.findall(r"[^,\s]+", data.languages.lower()) or sorted(by_language | tests):
        if language not in by_language | tests:
            known = ", ".join(sorted(by_language | tests))
            raise UserError(f"data.languages has {language}. The files have only: {known}.")
        for split, items in ("dev", by_language.get(language)), ("test", tests.get(language)):
            if items:
                found[split if language == "en" else f"{split}_{language}"] = items
    # The test splits come last, so that they have what dev has tuned.
    return dict(sorted(found.items(), key=lambda item: item[0].startswith("test")))


def _by_language(
    files: list[File], read: Callable[[File], Mapping[str, list[Any]]]
) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for file in files:
        for language, items in read(file).items():
            if not language:
                like = f"dev-de{file.path.suffix}"
                raise UserError(f"{file} does not say its language. Name it like {like}.")
            found.setdefault(language, []).extend(items)
    return found
