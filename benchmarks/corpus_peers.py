"""What `prepare.py peers` times beside `prepare`, each on two cores and a folder of JSON Lines."""

import itertools
import json
import pathlib
import sys


def tokenizers(folder, vocab):
    """Only encodes, by the library's fastest call, and keeps nothing."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{vocab}/tokenizer.json")
    for file in pathlib.Path(folder).iterdir():
        with file.open() as lines:
            while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
                tokenizer.encode_batch_fast(texts, add_special_tokens=False)


def datatrove(folder, work):
    """Its four stages of MinHash, at its defaults, which are FineWeb's."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    signatures, buckets, copies = (f"{work}/{name}" for name in ("signatures", "buckets", "copies"))
    writer = JsonlWriter(f"{work}/kept", compression=None)
    stages = [
        ([JsonlReader(folder), minhash.MinhashDedupSignature(signatures)], 2),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, copies)], 1),
        ([JsonlReader(folder), minhash.MinhashDedupFilter(copies), writer], 2),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, min(tasks, 2), f"{work}/logs{number}").run()


if __name__ == "__main__":
    {"tokenizers": tokenizers, "datatrove": datatrove}[sys.argv[1]](*sys.argv[2:])
