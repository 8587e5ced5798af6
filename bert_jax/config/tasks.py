"""The keys of each task. `tasks/registry.py` has the code of the tasks of these names."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from bert_jax.config import rules
from bert_jax.config.key import Key, Resume
from bert_jax.config.keys import BRANCH, COMMON, FREE, INCIDENTAL, MOVABLE, SHARE, STEPS
from bert_jax.errors import UserError

_TOKENS = (1, 65536)
# The rule of every key under `custom`.
CUSTOM = BRANCH


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    keys: tuple[Key, ...]
    # Its own defaults, for keys that it shares with other tasks.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Whether it has a dev split for each language, which `report` averages.
    multilingual: bool = False


# fmt: off
PRETRAINING = (
    Key("train.tokens", 0, "A budget in tokens, such as `3e9`, which overrides `train.steps` and "
        "`train.epochs`. Padding counts.", FREE, range=(0, 10**15)),
    Key("train.phases", (0.9, 0.1), "The share of the steps for each length in the records, the "
        "shortest first. Records of one length have one phase."),
    Key("train.phase_batches", (), "For each phase, a factor on `train.batch_size`."),
    Key("train.causal_steps", 0, "So many of the first steps predict each next token from left to "
        "right, with the same weights. Each takes about twice as long.", range=(0, 10**9)),
    Key("train.unigram_bias", False, "Starts the MLM bias at the tokens' log frequencies, for "
        "records from `prepare`."),
    Key("train.near_start", False, "Starts the first layer's heads attending to nearby tokens, by "
        "sine waves in the position table or by rotary positions."),
    Key("train.init_std", 0.02, "The standard deviation of new embeddings and kernels.",
        range=(1e-4, 1)),
    Key("optimizer.embedding_factor", 1.0, "The embedding tables' learning rate as a multiple of "
        "the others'.", BRANCH),
    Key("optimizer.phase_rates", (), "For each phase, a factor on the peak rate. Each phase then "
        "has a schedule of its own.", BRANCH),
    Key("optimizer.phase_warmups", (), "With `optimizer.phase_rates`, each phase's share of "
        "warmup steps.", BRANCH),
    Key("model.add_tokens", "", "Words to add to the vocabulary of `init`: a file with one on each "
        "line, or a comma-separated list."),
    Key("model.replace_vocab", False, "Gives `init` the tokenizer that `vocab` names. Each token's "
        "embedding starts from the pieces that used to spell it."),
    Key("model.lengthen", False, "Gives `init` `data.max_length` positions, as `longer` does."),
    Key("model.rope_theta", float, "With `model.lengthen`, the new base of global rotary layers. "
        "If unset, it grows with the length to the power 4/3.", range=(1, 1e12)),
    Key("model.window", 0, "With `model.lengthen`, makes a Longformer whose tokens see this many "
        "on either side. If unset, 256 for a model with BERT's layers.", range=(0, 65536)),

    Key("data.embedded", False, "If no data is named, trains on Python's documentation."),
    Key("data.weights", (), "If `data.dir` names several folders of records, with commas between "
        "them, each one's share of the tokens. If empty, they go by size.", BRANCH),
    Key("data.decay_weights", (), "Other shares, for the decay of `optimizer.schedule=wsd`.",
        BRANCH),
    Key("data.redraw_masks", False, "Draws the training masks at read time. The held-out masks "
        "stay as stored. If unset, true for records of fewer than ten passes."),
    Key("data.mask_rate", float, "The share of the tokens to predict. For this key and the next "
        "four, a value other than the records' redraws the masks."),
    Key("data.mask_shares", (), "The shares that become `[MASK]`, stay, and become random."),
    Key("data.whole_word", bool, "Masks all the pieces of a word together."),
    Key("data.mask_spans", (), "The weights of masked spans of 1, 2, 3 ... words."),
    Key("data.mask_by_span", bool, "A span's tokens are all masked, all kept or all random."),
    Key("data.final_mask_rate", float, "The mask rate moves linearly to this one while the "
        "learning rate decays.", range=(0.001, 1)),
    Key("data.mask_smoothing", 0.0, "A token is chosen in proportion to its count to the power of "
        "minus this, which favours rare tokens.", range=SHARE),
    Key("data.pairs", "any", "`any` learns what the records' sentence pairs say, and `none` has no "
        "such loss. `nsp` and `sop` (sentence order) refuse other records, and make such pairs of "
        "raw text.",
        choices=("any", "none", "nsp", "sop")),
    Key("data.usual_vocab", "", "The vocabulary that `plan`, `compile` and the suggested `prepare` "
        "command assume when there are no records.", INCIDENTAL),
    Key("data.usual_flags", "--max-length 128,512", "The other flags of the suggested `prepare` "
        "command.", INCIDENTAL),
    Key("data.raw_text", False, "The data is text, and the run makes its records, as in `adapt`."),
    Key("data.max_length", 128, "For raw text, the tokens in a row. If unset and there is an "
        "`init`, from 128 to 512, as the documents need.", range=(5, 65536)),
    Key("data.row_lengths", (), "For raw text, a length for each phase, unless `data.max_length` "
        "is given. The phases share out the text, and the held-out masks are the paper's."),
    Key("data.vocab_size", 0, "For raw text without `vocab` or `init`, learns a cased byte-level "
        "BPE vocabulary of this size.", range=(0, 2**20)),
    Key("data.dev_share", 0.05, "For raw text, the share to hold out.", range=(0.001, 0.5)),
    Key("data.dedup", True, "For raw text, drops near-duplicates, and the lines that many "
        "documents have."),
    Key("data.text_field", "text", "For raw text, the field of JSON Lines, Parquet or TFDS."),
    Key("data.language", "en", "For raw text, the language, for splitting sentences."),
    Key("data.document", "auto", "For raw text, what one document is.",
        choices=("auto", "line", "file")),

    Key("eval.probe", "", "A table of `text` and `label`. Each evaluation scores a linear "
        "classifier on the frozen encoder, as the split `probe`.", INCIDENTAL),
    Key("eval.probe_pairs", "", "A table of `query` and `positive`. Each evaluation scores a "
        "search by the frozen encoder, as the split `probe_pairs`.", INCIDENTAL),

    Key("objective.name", "mlm", "What pre-training predicts.",
        choices=("mlm", "lm", "span", "electra", "distil")),
    Key("objective.generator_share", 0.25, "For `electra`, the generator's share of the width.",
        range=(0.01, 1)),
    Key("objective.detection_weight", 50.0, "For `electra`, the weight of the detection loss."),
    Key("objective.teacher", "", "For `distil`, a source with an MLM head.", MOVABLE),
    Key("objective.temperature", 2.0, "For `distil`, the softmax temperature.", range=(0.01, 100)),
    Key("objective.distil_weights", (5.0, 2.0, 1.0), "For `distil`, the weights of the "
        "distillation, MLM and cosine losses."),
)

FINE_TUNING = (
    Key("data.test", "", "The files for `mode=predict`. If they have labels, any mode also scores "
        "them as the split `test`, which never chooses a checkpoint.", FREE),
    Key("data.sheet", "", "The sheet of an `.xlsx` file, if several have the columns.", MOVABLE),
    Key("data.max_length", 128, "The tokens in an example. If unset, evaluation uses the length "
        "of training, and training stays within the model's limit. `classify` reads 512, or more "
        "if the texts need that and the model allows it.", range=(5, 65536)),
    Key("data.pack", True, "Packs several examples in a row. It changes the speed, and which "
        "elements dropout picks."),
    Key("model.read_layers", (), "The layers whose states the head reads, concatenated. 0 is the "
        "embeddings, and -1 the last layer."),
    Key("model.keep_layers", int, "Keeps only so many of the lowest layers of `init`.",
        range=(1, 1024)),
    Key("train.freeze_encoder", False, "Trains the head alone."),
    Key("optimizer.head_factor", 1.0, "The head's learning rate, as a multiple of the encoder's. "
        "If it and the rate are unset, 50 for a new head in `classify` and `ner`.", BRANCH,
        range=(0, 10**4)),
)
_CLASS_WEIGHTS = Key(
    "train.class_weights", "", "Weights in the loss, for skewed labels: `balanced`, one for each "
    "label in order (`1,5`), or by name (`spam=5`), with 1 for the others. In multi-label "
    "classification they weigh each label's positive examples.", structured=True,
)
_LABEL_NAMES = Key(
    "data.label_names", "", "For labels that are written as numbers, their names from that of 0 "
    "on: a file with one on each line, or a comma-separated list.", MOVABLE,
)
_HOLD_OUT = (
    # The tasks that had no such key held nothing out.
    Key("data.dev_share", 0.1, "Without a dev split, the share of the training data to hold out.",
        range=(0, 0.5), before=0.0),
    Key("data.keep_together", "similar", "Which examples stay on one side of that split. `similar` "
        "ones differ only in case, spacing or Unicode form, or share a long text.",
        choices=("similar", "identical"), before="identical"),
)
_GROUP = Key(
    "data.group", "", "A column. Rows that share its value stay on one side of the automatic split."
)
_CALIBRATE = Key(
    "train.calibrate", True, "Divides a classifier's logits by a temperature that is fitted on "
    "dev, so that its scores are probabilities.", before=False,
)
_TEACHER = (
    Key("objective.teacher", "", "A model that was trained on these labels, whose probabilities "
        "are learnt beside them. It may have another tokenizer.", MOVABLE),
    Key("objective.temperature", 2.0, "With a teacher, what both models' logits are divided by in "
        "the loss.", range=(0.01, 100)),
    Key("data.unlabelled", "", "More texts for the teacher to label: tables, or files with a text "
        "on each line, named as for `data.train`.", MOVABLE),
)
_GLUE = (Key("data.name", "", "The GLUE task."), _CLASS_WEIGHTS, _CALIBRATE)
_SQUAD = (
    Key("data.name", "v1.1", "The version of SQuAD: `v1.1` or `v2.0`."),
    Key("data.stride", 128, "The tokens between the starts of a context's windows.", range=_TOKENS),
    Key("data.max_question_length", 64, "Longer questions are truncated.", range=_TOKENS),
    Key("data.max_answer_length", 30, "The longest answer, in tokens.", range=_TOKENS),
    Key("data.n_best", 20, "The answers to list for each question.", FREE, range=(1, 1000)),
    Key("data.null_threshold", float, "For `v2.0`, overrides the threshold for giving no answer, "
        "which is otherwise tuned on dev.", FREE, range=(-1e9, 1e9)),
)
_NER = (
    Key("data.column", 0, "In a CoNLL file, the column of the tags, from 1. 0 is the last."),
    Key("data.text", "", "In JSON or a table, the column of the text or of the list of tokens. If "
        "empty, a column with a usual name is taken."),
    Key("data.label", "", "In JSON or a table, the column of the spans or of the list of tags."),
    Key("data.context", 64, "The tokens of the document that a window shows on either side. If "
        "unset, as in training, and at most a quarter of `data.max_length`."),
    _LABEL_NAMES,
    _CLASS_WEIGHTS,
    *_TEACHER,
)
_CLASSIFY = (
    Key("data.text", "", "The column of the text: a name, or a number from 1 if there is no "
        "header. If empty, a column with a usual name is taken."),
    Key("data.pair", "", "The column of a second text, for pairs."),
    Key("data.label", "", "The column of the label, or comma-separated 0/1 columns."),
    Key("data.target", "auto", "What a text has: one class, a number, or any number of `labels`, "
        "which a column of lists implies.", choices=("auto", "class", "number", "labels")),
    Key("data.separator", "", "For `labels`, what stands between a text's labels. If empty, a line "
        "end, a bar, a semicolon or a comma."),
    Key("data.decimal", "auto", "For `number`, the decimal mark. The other one may part thousands.",
        choices=("auto", "point", "comma")),
    _LABEL_NAMES,
    _CLASS_WEIGHTS,
    Key("data.long_texts", "head", "What is read of a text over `data.max_length`: its start, its "
        "start and its end, or all of it in windows, whose logits are averaged.",
        choices=("head", "head_tail", "windows")),
    Key("data.max_windows", int, "For `windows`, the most that a text has. If unset, 16.",
        range=(1, 4096)),
    _CALIBRATE,
    *_TEACHER,
    Key("model.pooling", "none", "With `mean` or `cls`, the head reads that vector, and starts as "
        "a logistic regression on it. If unset, an embedding model's own for single texts with one "
        "class each.", choices=("none", "mean", "cls")),
    Key("data.folds", 0, "Holds nothing out, and scores by cross-validation with so many folds. If "
        "unset, 5 with `model.pooling`, under 1,000 rows and no dev split.", range=(0, 20)),
)
_LANGUAGES = (Key("data.languages", "", "Comma-separated codes. If empty, all in the files."),)
_BLIMP = (
    Key("data.pairs_per_paradigm", 0, "Scores only the first so many pairs of each paradigm. 0 is "
        "all of them.", range=STEPS),
)
_SEARCH = (
    Key("data.test", "", "A table to score as the split `test`, which never chooses a checkpoint. "
        "If empty, `qrels/test.tsv` in `data.dir`.", FREE),
    *(key for key in FINE_TUNING if key.name in ("data.sheet", "data.pack")),
    Key("data.max_length", int, "The tokens of a text, or for a reranker of a pair. If unset, as "
        "the model was trained, or else 512.", range=(5, 65536)),
    Key("data.negatives", 0, "For training on a BEIR folder, each query's hard negatives: those "
        "judged irrelevant, and then BM25's best.", range=(0, 1024)),
    Key("data.language", "en", "The language of BM25's stemmer and stop words, or `none`."),
    Key("data.bm25", "full", "`simple` knows fewer scripts and no word of one letter, and ranks "
        "documents that do not match too. Runs of earlier releases go on with it.",
        choices=("full", "simple"), before="simple"),
    Key("data.ignore_identical_ids", True, "Leaves out the document that has the query's id, as "
        "BEIR does, unless it is judged relevant.", before=False),
    Key("data.text", "", "The column of the query or the first text. If empty, a column with a "
        "usual name is taken.", MOVABLE),
    Key("data.pair", "", "The column of the positive document or the second text.", MOVABLE),
    Key("data.label", "", "The column of each pair's score, or `none` if there is none.", MOVABLE),
)
_EMBEDDING = (
    Key("model.pooling", "", "`mean`, `cls`, `max`, `lasttoken`, `weightedmean` or "
        "`mean_sqrt_len_tokens`. If empty, that of `init`, or else the mean."),
    Key("model.query_prompt", str, "The text before each query. If unset, that of `init`."),
    Key("model.document_prompt", str, "The text before each document. If unset, that of `init`."),
    Key("model.matryoshka", (), "Narrower widths at which the loss is also taken, and the model "
        "also scored. If empty, those of `init`."),
    Key("objective.scale", float, "The factor on similarities in the loss. If unset, 20 for the "
        "cosine, or else 1.", range=(1e-3, 1e4)),
    Key("objective.distillation", "kl", "The loss for a teacher's scores.",
        choices=("kl", "margin_mse")),
)
_RERANKER = (
    Key("objective.loss", "pointwise", "`pointwise` is binary cross-entropy on each pair. "
        "`listwise` is cross-entropy over a query's documents. If unset, the latter, except for "
        "pairs with a score.", choices=("pointwise", "listwise")),
    Key("data.first_stage", "", "Run files of TREC, MS MARCO or PyTerrier, whose best documents "
        "are reranked in evaluation. If empty, BM25's are.", MOVABLE),
    Key("data.candidates", 100, "The documents to rerank for each query.", range=(1, 1000)),
)
# fmt: on


def _fine_tuning(
    keys: tuple[Key, ...], defaults: Mapping[str, Any], multilingual: bool = False
) -> TaskSpec:
    shared = {"optimizer.learning_rate": 3e-5, "log.every": 50, "checkpoint.keep": 1}
    return TaskSpec(keys, {**shared, **defaults}, multilingual)


_OWN_DATA = (*_HOLD_OUT, _GROUP)
_SQUAD_DEFAULTS = {"optimizer.learning_rate": 5e-5, "data.max_length": 384}
_SEARCH_DEFAULTS = {"train.epochs": 1.0, "log.every": 10}

TASKS = {
    "pretrain": TaskSpec(PRETRAINING, {"train.epochs": 0.0}),
    "glue": _fine_tuning((*FINE_TUNING, *_HOLD_OUT, *_GLUE), {}),
    "squad": _fine_tuning((*FINE_TUNING, *_HOLD_OUT, *_SQUAD), _SQUAD_DEFAULTS),
    "swag": _fine_tuning((*FINE_TUNING, *_HOLD_OUT), {"optimizer.learning_rate": 2e-5}),
    "ner": _fine_tuning((*FINE_TUNING, *_OWN_DATA, *_NER), {"data.max_length": 256}),
    "classify": _fine_tuning(
        (*FINE_TUNING, *_OWN_DATA, *_CLASSIFY), {"data.max_length": rules.USUAL_LENGTH}
    ),
    "xnli": _fine_tuning(
        (*FINE_TUNING, *_LANGUAGES, _CLASS_WEIGHTS, _CALIBRATE),
        {"optimizer.learning_rate": 5e-5},
        multilingual=True,
    ),
    "xquad": _fine_tuning((*FINE_TUNING, *_SQUAD, *_LANGUAGES), _SQUAD_DEFAULTS, multilingual=True),
    "embedding": _fine_tuning(
        (*_OWN_DATA, *_SEARCH, *_EMBEDDING), _SEARCH_DEFAULTS | {"train.batch_size": 64}
    ),
    "reranker": _fine_tuning(
        (*_OWN_DATA, *_SEARCH, *_RERANKER), _SEARCH_DEFAULTS | {"data.negatives": 4}
    ),
    "blimp": TaskSpec(_BLIMP, {"mode": "eval", "train.batch_size": 256}),
}


@functools.cache
def keys_of(task: str) -> dict[str, Key]:
    """All the keys of a task, with its defaults."""
    if task not in TASKS:
        raise UserError(f"task is {task!r}. It must be one of: {', '.join(TASKS)}.")
    keys = {key.name: key for key in (*COMMON, *TASKS[task].keys)}
    for name, default in {"task": task, "name": task, **TASKS[task].defaults}.items():
        keys[name] = dataclasses.replace(keys[name], default=default)
    return keys


def as_it_ran(task: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config by dotted key, with what that run did for the keys that are newer."""
    keys = keys_of(task).values()
    older = {key.name: key.fallback if key.before is None else key.before for key in keys}
    in_json = json.loads(json.dumps(older))
    values = {key: stored.get(key, value) for key, value in in_json.items()}
    if stored.get("data.nsp") is False:  # That key is gone.
        values["data.pairs"] = "none"
    return values | {key: value for key, value in stored.items() if key.startswith("custom.")}


def resume_rule(task: str, key: str) -> Resume:
    return CUSTOM if key.startswith("custom.") else keys_of(task)[key].resume


def incidental_keys(task: str) -> set[str]:
    """Runs that differ only in these are the same experiment."""
    return {name for name, key in keys_of(task).items() if key.resume is INCIDENTAL}
