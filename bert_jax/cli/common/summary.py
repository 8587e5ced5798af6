"""What `main` prints when a run ends. The embedded default gets a short tour."""

import collections
import shlex
import sys

from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.corpus import embedded
from bert_jax.inference.bert import Bert
from bert_jax.storage.lookup import open_source
from bert_jax.storage.workdir import RESULTS_FILE
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training.progress import format_scores
from bert_jax.training.task import Results

_CLASSES_SHOWN = 10
_SENTENCES = (
    "Return [MASK] if the file exists, and false otherwise.",
    "This method should [MASK] called only once.",
    "Raises an exception if the value is [MASK] a string.",
    "Return the number [MASK] bytes in the buffer.",
)


def show(config: ConfigDict, workdir: paths.PathLike, results: Results) -> None:
    for split, scores in results.items():
        if config.mode == "predict" and split.startswith("dev"):  # They are from training.
            continue
        print(f"{split}: {format_scores(scores)}")
        by_class: Results = collections.defaultdict(dict)
        for name, value in scores.items():
            metric, _, label = name.partition("/")
            if label and split == "dev":
                by_class[label][metric] = value
        worst_first = sorted(by_class.items(), key=lambda item: _main_score(item[1]))
        for label, its_scores in worst_first[:_CLASSES_SHOWN]:
            print(f"  {label}: {format_scores(its_scores)}")
        if len(by_class) > _CLASSES_SHOWN:
            print(f"  These are the worst {_CLASSES_SHOWN} of {len(by_class)}.")
    print(f"Results: {paths.absolute(workdir) / RESULTS_FILE}")
    has_predictions = paths.matching(paths.absolute(workdir), "dev_predictions.*")
    if TASK_KINDS[config.task].lists_mistakes and has_predictions and config.mode != "predict":
        print(f"To see its mistakes: bert-jax errors {shlex.quote(str(workdir))}")
    is_default = config.data.get("embedded") and embedded.has_made(config.data.dir)
    is_mlm = is_default and config.mode == "train" and config.objective.name == "mlm"
    if is_mlm and "mask_loss" in results["dev"]:
        _tour(str(workdir), results)


def _main_score(scores: dict[str, float]) -> float:
    return scores.get("f1", scores.get("accuracy", 0))


def _tour(workdir: str, results: Results) -> None:
    after = results["dev"]["mask_loss"]
    unigram = results["dev"]["unigram_loss"]
    print("\nHeld-out loss at [MASK] positions, in nats:")
    if "dev_at_start" in results:
        print(f"  before training        {results['dev_at_start']['mask_loss']:.2f}")
    print(f"  word frequencies only  {unigram:.2f}")
    print(f"  after training         {after:.2f}  (the context is worth {unigram - after:.2f})")

    bert = Bert(open_source(workdir))
    if bert.config.positions != "learned":
        print(
            f"To learn within minutes, this model has short rows and model.positions="
            f"{bert.config.positions}. The other configs have the paper's settings."
        )
    print()
    for sentence in _SENTENCES:
        guesses = ", ".join(f"{c.token} {c.score:.0%}" for c in bert.fill_mask(sentence, 3)[0])
        print(f"  {sentence:<56}{guesses}")

    python = shlex.quote(sys.executable)
    ask = 'import sys, bert_jax; print(bert_jax.load(sys.argv[1]).fill_mask("Return a [MASK]."))'
    print(f"""
Next, to ask it yourself:
  {python} -c {shlex.quote(ask)} {shlex.quote(workdir)}
To fine-tune a released model on your copy of GLUE (docs/quickstart.md needs no data):
  {python} -m bert_jax.main --config=glue:sst2 --config.data.dir=glue_data/SST-2 \\
      --config.init=google/bert_uncased_L-2_H-128_A-2
To pre-train BERT-Base on your own text:
  {python} -m bert_jax prepare my_text/ --vocab google-bert/bert-base-uncased --output records/mine
  {python} -m bert_jax.main --config=base_gpu --config.data.dir=records/mine""")
