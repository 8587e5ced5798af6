"""The splits of zero-shot transfer: English to train on, and a dev split for each language."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.errors import UserError


def by_split(
    config: ConfigDict,
    read: Callable[[epath.Path], Mapping[str, list[Any]]],
    pattern: str,
    example: str,
) -> dict[str, list[Any]]:
    """English is "dev", and so alone picks the best checkpoint. German is "dev_de"."""
    data, found = config.data, collections.defaultdict[str, list[Any]](list)
    if config.mode == "predict":
        raise UserError(f"{config.task} scores labelled files. Use mode=eval and data.dev.")
    if config.mode == "train":
        if not data.train:
            raise UserError("There is no English training file. Set data.train, or mode=eval.")
        for file in paths.find_files(data.train):
            found["train"] += [item for items in read(file).values() for item in items]

    files = paths.find_files(data.dev or data.dir) if data.dev or data.dir else []
    files = [file for file in files if data.dev or re.search(pattern, file.name.lower())]
    by_language = collections.defaultdict[str, list[Any]](list)
    for file in files:
        for language, items in read(file).items():
            if not language:
                raise UserError(
                    f"{file} does not say its language. Name it like dev-de{file.suffix}."
                )
            by_language[language] += items
    if not by_language:
        raise UserError(
            f"There is no file named like {example} in {data.dir or 'data.dir'}. Set data.dir to "
            "their folder, or name some with data.dev."
        )
    for language in re.findall(r"[^,\s]+", data.languages.lower()) or sorted(by_language):
        if language not in by_language:
            known = ", ".join(sorted(by_language))
            raise UserError(f"data.languages has {language}. The files have only: {known}.")
        found["dev" if language == "en" else f"dev_{language}"] = by_language[language]
    return found
