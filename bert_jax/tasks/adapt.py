"""Records for further pre-training, made in the workdir from the text that the config names."""

import dataclasses
import logging
import re
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from bert_jax.corpus.inputs import find_units
from bert_jax.corpus.layouts import Reading
from bert_jax.corpus.plan import NoPairs
from bert_jax.corpus.prepare import prepare, signature
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.storage.source import Source
from bert_jax.tasks.pretrain_records import wanted_masking

_log = logging.getLogger(__name__)


def names_text(config: ConfigDict) -> bool:
    """With `data.raw_text`, all data is text but that which is named like records."""
    if not config.data.raw_text:
        return False
    units = find_units([config.data.train or config.data.dir or config.data.dev])
    return not any(re.search(r"\.tf_?record[^/]*$", unit.name) for unit in units)


def prepared(
    config: ConfigDict, source: Source, workdir: epath.Path, has_nsp_head: Callable[[], bool]
) -> Records:
    """Unless the config decides, there are pairs if both the model and the text allow them."""
    data = config.data
    if not 8 <= data.max_length <= source.config.max_positions:
        raise UserError(
            f"data.max_length is {data.max_length}. Set it from 8 to the model's "
            f"{source.config.max_positions} positions, or use the longer config."
        )
    if any(f"{workdir}/".startswith(f"{data[key]}/") for key in ("dir", "train") if data[key]):
        raise UserError(f"The workdir {workdir} lies in the folder of the text. Name another.")
    asked = data.nsp if data.nsp is not None or data.pairs == "any" else data.pairs != "none"
    pairs = has_nsp_head() if asked is None else asked
    # What ALBERT's head for pairs knows is their order.
    by_order = data.pairs == "sop" or (
        data.pairs == "any" and family_of(source.config).pairs == "sop"
    )
    recipe = Recipe(
        max_lengths=(data.max_length,),
        dupe_factor=1,
        held_out=0 if data.dev else data.dev_share,
        nsp=pairs,
        sentence_order=pairs and by_order,
        masking=wanted_masking(config, Masking()),
        reading=Reading(data.text_field, data.language, data.document, data.encoding),
    )
    try:
        return _with_dev(config, source, workdir, recipe)
    except NoPairs as error:
        cause = str(error).partition(". ")[0]
        if asked:
            raise UserError(f"{cause}. Set data.nsp=false.") from None
        _log.info("%s. Training without next-sentence prediction.", cause)
        return _with_dev(
            config, source, workdir, dataclasses.replace(recipe, nsp=False, sentence_order=False)
        )


def _with_dev(config: ConfigDict, source: Source, workdir: epath.Path, recipe: Recipe) -> Records:
    def records_of(text: str) -> Records:
        # The name follows the files, so changed text is never taken for that of an earlier start.
        folder = workdir / "records" / signature(find_units([text]), source.tokenizer, recipe)
        if not (folder / manifest.MANIFEST_FILE).exists():
            _log.info("Preparing records of %s", text)
            summary = prepare([text], source.tokenizer, folder, recipe)
            _log.info("; ".join(f"{round(value, 2):,} {name}" for name, value in summary.items()))
        return manifest.read_manifest(folder, source.tokenizer)

    data = config.data
    found = records_of(data.train or data.dir) if data.train or data.dir else Records()
    dev = records_of(data.dev).train if data.dev else found.dev
    return dataclasses.replace(found, dev=dev, pairs=recipe.pairs)
