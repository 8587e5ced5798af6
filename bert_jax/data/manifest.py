"""Says which records there are: from `prepare`'s manifest, or by reading files that have none."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import numpy as np
from etils import epath

from bert_jax import paths
from bert_jax.data.masking import Masking
from bert_jax.data.tfrecords import Shape, Shard, Split, read_in_order, read_shape
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
# Marks a folder that `prepare` has begun and not finished.
UNFINISHED_FILE = "UNFINISHED"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Records:
    """One split for each row length, shortest first."""

    train: tuple[Split, ...] = ()
    dev: tuple[Split, ...] = ()
    # How often each id occurs in the training text, where that is known.
    token_counts: np.ndarray | None = None
    # How they were masked. Where that is not recorded, it is taken to be the paper's way.
    masking: Masking = Masking()
    # What a pair's label says: "nsp", "sop", or "" without pairs. None where it is not recorded.
    pairs: str | None = None
    # Of a mixture, each folder's name and records. The fields above are then of all together.
    sources: tuple[tuple[str, "Records"], ...] = ()

    @property
    def fingerprint(self) -> str:
        """Tells one set of records from another, wherever it is kept."""
        if self.sources:
            each = [records.fingerprint for _, records in self.sources]
            return hashlib.sha256(json.dumps(each).encode()).hexdigest()
        sizes = [
            [(shard.rows, shard.bytes) for shard in split.shards] for split in self.train + self.dev
        ]
        return hashlib.sha256(json.dumps(sizes).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        """For the other hosts, which then need not look at the files."""
        counts = None if self.token_counts is None else self.token_counts.tolist()
        sources = [(name, records.to_json()) for name, records in self.sources]
        own = dataclasses.asdict(dataclasses.replace(self, sources=()))
        return own | {"token_counts": counts, "sources": sources}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Records":
        def split(each: dict[str, Any]) -> Split:
            shards = tuple(Shard(**shard) for shard in each["shards"])
            return Split(Shape(**each["shape"]), shards, each["reach"], each["fill"])

        train, dev = (tuple(map(split, values[name])) for name in ("train", "dev"))
        counts = None if values["token_counts"] is None else np.array(values["token_counts"])
        sources = tuple((name, cls.from_json(each)) for name, each in values["sources"])
        return cls(train, dev, counts, Masking(**values["masking"]), values["pairs"], sources)


def warn_of_short_documents(splits: Sequence[Split]) -> None:
    for split in splits:
        if 0 < split.reach < split.shape.length:
            _log.warning(
                f"There are too few long documents for rows of {split.shape.length:,} tokens, "
                f"which will train only the first {split.reach:,} positions. Add books or other "
                "long texts, or use shorter rows."
            )


def write_manifest(
    folder: epath.Path, records: Records, tokenizer: Tokenizer, details: dict[str, Any]
) -> None:
    """Call this last: a folder is whole when it has a manifest."""

    def listed(split: Split) -> dict[str, Any]:
        shards = [vars(s) | {"path": epath.Path(s.path).name} for s in split.shards]
        return {"shape": vars(split.shape), "shards": shards, "reach": split.reach}

    assert records.token_counts is not None
    tokenizer.save(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "tokenizer": tokenizer.fingerprint,
        **details,
        "train": [listed(split) for split in records.train],
        "dev": [listed(split) for split in records.dev],
        "token_counts": records.token_counts.tolist(),
    }
    paths.write_json(folder / MANIFEST_FILE, manifest)


def read_manifest(folder: epath.Path, tokenizer: Tokenizer) -> Records:
    """Also checks that the shards are all there, and were made with this tokenizer."""
    file = folder / MANIFEST_FILE
    manifest = paths.read_json(file)
    paths.check_format(file, manifest.get("format_version"), FORMAT_VERSION)

    def split(listed: dict[str, Any]) -> Split:
        shards = (Shard(**(s | {"path": str(folder / s["path"])})) for s in listed["shards"])
        shape = Shape(**listed["shape"])
        fill = manifest.get("summary", {}).get(f"% fill of train rows of {shape.length}", 100) / 100
        return Split(shape, tuple(shards), listed.get("reach", 0), fill)

    try:
        made_with = manifest["tokenizer"]
        train, dev = (tuple(map(split, manifest[name])) for name in ("train", "dev"))
        masking = Masking(**manifest["recipe"].get("masking", {}))
        counts = np.array(manifest["token_counts"])
        records = Records(train, dev, counts, masking, manifest.get("pairs"))
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Run `bert-jax prepare` again.") from None
    if made_with != tokenizer.fingerprint:
        raise UserError(
            f"{file}: the records were made with another vocabulary or casing than the model's. "
            "Make them again with `bert-jax prepare --vocab` set to the model's source."
        )
    with futures.ThreadPoolExecutor(32) as pool:  # A bucket answers slowly, and there are many.
        list(pool.map(_check_size, [shard for split in train + dev for shard in split.shards]))
    return records


def pairs_beside(file: epath.Path) -> str | None:
    """`Records.pairs` for a shard that is named on its own."""
    listed = file.parent / MANIFEST_FILE
    return paths.read_json(listed).get("pairs") if listed.exists() else None


def _check_size(shard: Shard) -> None:
    path = epath.Path(shard.path)
    if not path.exists():
        raise UserError(f"{path} is in the manifest but missing. Copy or prepare the folder again.")
    if (size := path.stat().length) != shard.bytes:
        raise UserError(
            f"{path} is truncated or changed: it has {size:,} bytes, and the manifest says "
            f"{shard.bytes:,}. Copy or prepare the folder again."
        )


def survey(files: Sequence[epath.Path], tokenizer: Tokenizer, cache: epath.Path) -> Split:
    """Counts and checks loose record files. The counts are kept in `cache` for the next start."""
    for folder in {file.parent for file in files}:
        if (folder / MANIFEST_FILE).exists():
            read_manifest(folder, tokenizer)
    kept = paths.read_json(cache) if cache.exists() else {}
    counts = dict(kept.get("rows", {})) if kept.get("format_version") == FORMAT_VERSION else {}
    shape = read_shape(str(files[0]))
    shards = []
    for file in files:
        stat = file.stat()
        key = f"{file} {stat.length} {stat.mtime} {shape} {tokenizer.fingerprint[:16]}"
        if key not in counts:
            _log.info("Counting the records of %s", file)
            counts[key] = _count(str(file), shape, tokenizer)
        shards.append(Shard(str(file), counts[key], stat.length))
    if counts != kept.get("rows"):
        cache.parent.mkdir(parents=True, exist_ok=True)
        paths.write_json(cache, {"format_version": FORMAT_VERSION, "rows": counts})
    return Split(shape, tuple(shards))


def _count(file: str, shape: Shape, tokenizer: Tokenizer) -> int:
    if (own := read_shape(file)) != shape:
        raise UserError(
            f"{file} has records of {own}, and the first file has {shape}. Name files of one "
            "shape, and train on the others in a second run that has this one as its init."
        )
    limits = {
        "token_ids": len(tokenizer),
        "mlm_labels": len(tokenizer),
        "type_ids": 2,
        "nsp_labels": 2,
        "mlm_places": shape.length,
    }
    rows = 0
    for batch in read_in_order([file], shape, 1024):
        for key, limit in limits.items():
            if (bad := batch[key][(batch[key] < 0) | (batch[key] >= limit)]).size:
                raise UserError(
                    f"{file} has {key} of {bad[0]}, outside 0 to {limit - 1}. Give the vocabulary "
                    "that made the records (vocab or init), or make them again."
                )
        has_cls = tokenizer.frame(1).before and tokenizer.frame(2).before
        if has_cls and (batch["token_ids"][:, 0] != tokenizer.cls_id).any():
            raise UserError(
                f"{file} has rows that do not start with [CLS] (id {tokenizer.cls_id}). Give the "
                "vocabulary that made the records (vocab or init), or make them again."
            )
        rows += len(batch["token_ids"])
    return rows
