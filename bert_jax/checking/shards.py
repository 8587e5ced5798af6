"""Reads the records' files for a while, and verifies each record's checksum."""

import random
import time
from concurrent import futures

import jax

from bert_jax.checking.report import Report
from bert_jax.data.manifest import Records
from bert_jax.data.tfrecords import Shard, count_records
from bert_jax.errors import UserError
from bert_jax.runtime import hosts, process

_SECONDS = 60
_THREADS = 8


def check_shards(report: Report, records: Records) -> None:
    """The hosts share the files. Where time runs out, another check reads another sample."""
    held_out, training = (
        [shard for split in splits for shard in split.shards]
        for splits in (records.dev, records.train)
    )
    random.Random(hosts.from_first(time.time_ns())).shuffle(training)
    shards, deadline = held_out + training, time.monotonic() + _SECONDS

    def verified(shard: Shard) -> bool:
        if time.monotonic() > deadline:
            return False
        if (rows := count_records(shard.path)) != shard.rows:
            raise UserError(
                f"{shard.path} has {rows:,} records, and the manifest says {shard.rows:,}. Copy or "
                "prepare the folder again."
            )
        return True

    process.tensorflow()  # Several threads must not import it at once.
    with hosts.together(), futures.ThreadPoolExecutor(_THREADS) as pool:
        own = sum(pool.map(verified, shards[jax.process_index() :: jax.process_count()]))
    read, size = sum(hosts.from_all(own)), sum(shard.bytes for shard in shards)
    text = f"The records are {size / 1e6:,.1f} MB in {len(shards):,} files. "
    if read == len(shards):
        text += "Every record has the right checksum."
    else:
        text += f"There was time to read {read:,}, in which every record has the right checksum."
    report.add("passed", text, files=len(shards), files_read=read, bytes=size)
