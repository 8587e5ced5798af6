"""What a model gets wrong, from the prediction file of a split."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from bert_jax.errors import UserError
from bert_jax.io.labels import label_key
from bert_jax.scoring.entities import entities, tags_of_model
from bert_jax.textfiles import read_lines

# In place of a label or an entity that was missed, or that is not there.
NONE = "(none)"


@dataclasses.dataclass(frozen=True, slots=True)
class Decision:
    # In the user's file, or for CoNLL in the prediction file.
    line: int
    text: str
    gold: str
    predicted: str
    # How sure the model was, where that is recorded.
    score: float | None = None

    @property
    def is_right(self) -> bool:
        return self.gold == self.predicted


@dataclasses.dataclass(frozen=True)
class Mistakes:
    # One for each class, label, word or entity that is true or predicted.
    decisions: list[Decision]
    # For each text with a score, that score and whether all of its prediction is right.
    texts: list[tuple[float, bool]]
    # For a number, in place of those two: each line of the prediction file.
    numbers: list[dict[str, Any]]

    def by_class(self) -> list[tuple[str, float, float, float, int]]:
        """The name, F1, precision, recall and examples of each, with the lowest F1 first."""
        true = collections.Counter(d.gold for d in self.decisions)
        said = collections.Counter(d.predicted for d in self.decisions)
        right = collections.Counter(d.gold for d in self.decisions if d.is_right)
        found = [
            (
                x,
                200 * right[x] / (true[x] + said[x]),
                100 * right[x] / max(said[x], 1),
                100 * right[x] / max(true[x], 1),
                true[x],
            )
            for x in (true.keys() | said.keys()) - {NONE}
        ]
        return sorted(found, key=lambda row: (row[1], -row[4], row[0]))

    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        wrong = ((d.gold, d.predicted) for d in self.decisions if not d.is_right)
        return collections.Counter(wrong).most_common()

    def surest(self) -> list[Decision]:
        return sorted((d for d in self.decisions if not d.is_right), key=lambda d: -(d.score or 0))

    def coverage(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each score from the highest down, the percent of texts that reach it, their accuracy."""
        scores, right = np.array(self.texts).T
        levels, level_of = np.unique(-scores, return_inverse=True)
        count, correct = (np.cumsum(np.bincount(level_of, x)) for x in (None, right))
        return -levels, 100 * count / len(scores), 100 * correct / count


def read_mistakes(file: epath.Path) -> Mistakes:
    found = Mistakes([], [], [])
    if file.suffix == ".conll":
        found.decisions.extend(_tagged(file))
        return found
    spellings: dict[str, str] = {}
    lines = [json.loads(line) for line in read_lines(file)]
    predicted = dict.fromkeys(line["label"] for line in lines if "label" in line)
    for label in predicted:
        spellings.setdefault(label_key(label), label)
    for line in lines:
        if "gold" not in line:
            raise _unlabelled(file)
        text = " ||| ".join(line[key] for key in ("text", "pair") if key in line)
        if "value" in line:
            found.numbers.append(line | {"text": text})
            continue
        if "label" in line:
            gold = spellings.setdefault(label_key(line["gold"]), line["gold"])
            gold = line["gold"] if line["gold"] in predicted else gold
            own, score = [(text, gold, line["label"], line["score"])], line["score"]
        else:
            own, score = _spans(line) if "spans" in line else _label_set(line, text)
        decisions = [Decision(line["line"], *fields) for fields in own]
        found.decisions.extend(decisions)
        if score is not None:
            found.texts.append((score, all(decision.is_right for decision in decisions)))
    return found


def _unlabelled(file: epath.Path) -> UserError:
    return UserError(f"{file} has no labels to compare with. Evaluate on a file that has them.")


def _label_set(line: dict[str, Any], text: str) -> tuple[list[Any], float]:
    """A label that was missed is paired with one that was given wrongly, if there is one."""
    gold, said, scores = line["gold"], line["labels"], line["scores"]
    pairs = [(x, x) for x in said if x in gold]
    missed, extra = [x for x in gold if x not in said], [x for x in said if x not in gold]
    pairs += itertools.zip_longest(missed, extra, fillvalue=NONE)
    own = [(text, a, b, 1 - scores.get(a, 0) if b == NONE else scores.get(b)) for a, b in pairs]
    of_all = np.prod([p if x in said else 1 - p for x, p in scores.items()])
    return own, line.get("set_score", float(of_all))


def _spans(line: dict[str, Any]) -> tuple[list[Any], float | None]:
    gold, said = (
        [((s["start"], s["end"]), s["label"]) for s in line[k]] for k in ("gold", "spans")
    )
    scores = {(span["start"], span["end"]): span["score"] for span in line["spans"]}
    own = [(line["text"][slice(*at)], a, b, scores.get(at)) for at, a, b in _paired(gold, said)]
    return own, min(scores.values(), default=None)


def _paired(gold: Sequence[Any], said: Sequence[Any]) -> Iterator[tuple[Any, str, str]]:
    """Entities of the same extent belong together. Each is its extent and its type."""
    predicted = dict(said)
    for at, kind in sorted(gold, key=lambda entity: predicted.get(entity[0]) != entity[1]):
        yield at, kind, predicted.pop(at, NONE)
    yield from ((at, NONE, kind) for at, kind in predicted.items())


def _tagged(file: epath.Path) -> Iterator[Decision]:
    rows: list[Any] = [(n, *line.split("\t")) for n, line in enumerate(read_lines(file), 1)]
    if len(rows[0]) < 4:
        raise _unlabelled(file)
    scheme = tags_of_model(list({tag for row in rows for tag in row[2:]}))
    for is_filled, group in itertools.groupby(rows, lambda row: len(row) > 2):
        if not is_filled:
            continue
        numbers, words, *both = zip(*group, strict=True)
        if not scheme:
            yield from map(Decision, numbers, words, *both)
            continue
        gold, said = (
            [((a, b), x) for x, a, b in entities([scheme[t] for t in tags])] for tags in both
        )
        for (a, b), true, predicted in _paired(gold, said):
            yield Decision(numbers[a], " ".join(words[a:b]), true, predicted)
