"""The runs of `bert-jax scale`: at each width a long one, and shorter decays branched from it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from etils import epath

from bert_jax.config import Draft
from bert_jax.data.manifest import Records
from bert_jax.errors import UserError
from bert_jax.planning.outline import outline
from bert_jax.planning.plan import full_row_flops
from bert_jax.runner import settings
from bert_jax.runtime import process
from bert_jax.storage.locations import open_tokenizer
from bert_jax.sweeps import grid
from bert_jax.sweeps.scaling_law import Point
from bert_jax.sweeps.trials import read_trial
from bert_jax.tasks.pretraining import mixture, pretrain_records
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training.schedule import Schedule

# The runs at a width have one, two, three and four quarters of its tokens.
_PARTS = 4
_SET_HERE = "model.width", "train.tokens", "train.steps", "train.epochs", "resume_from"


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    arguments: list[str]
    point: Point


class Ladder:
    def __init__(self, spec: str, flags: Sequence[str], output: epath.Path) -> None:
        """`flags` are --config.KEY=VALUE for every run."""
        self.arguments, self._output = [f"--config={spec}", *flags], output
        draft = Draft(grid.config_of(self.arguments))
        _check(draft, flags)
        self._records = _records_of(draft)
        lengths = [split.shape.length for split in self._records.train]
        self._length = lengths[0]
        # A narrow model has too few rows to share out among phases, and learns little from them.
        own = {"checkpoint.export": False, "eval.every": 0}
        shortest_only = {
            "train.phases": ",".join(["1"] + ["0"] * len(lengths[1:])),
            "train.phase_batches": ",".join(["1"] * len(lengths)),
        }
        self._own = _flags(own) + _flags(shortest_only) * (len(lengths) > 1)
        self.size = functools.cache(self._size)

    @property
    def tokens_in_records(self) -> int:
        return sum(split.rows * split.shape.length for split in self._records.train)

    def usual_tokens(self, width: int) -> int:
        """What the config would train on at that width."""
        draft = self._draft({"model.width": width})
        return draft["train.steps"] * draft["train.batch_size"] * self._length

    def runs(self, width: int, tokens: float) -> list[Run]:
        """The long run comes first. Its steps before the decay are those of the others too."""
        keys = {"model.width": width, "train.tokens": round(tokens)}
        config = self._draft(keys).locked()
        in_step = config.train.batch_size * self._length
        steps = math.ceil(config.train.tokens / in_step)
        schedule = Schedule.of(config.optimizer, steps)
        part = schedule.decay_start // _PARTS
        warmup = schedule.warmup_steps
        if part < max(warmup, 1):
            least = math.ceil(_PARTS * max(warmup, 1) / (1 - schedule.decay_share) + 1) * in_step
            raise UserError(
                f"At width {width}, the shortest run would decay before its warmup ends. Raise "
                f"--tokens to {least:,} or more."
            )

        def run(steps: int, more: dict[str, object]) -> Run:
            point = Point(width, self.size(width), steps * in_step)
            arguments = [*self.arguments, *self._own, *_flags(keys | more)]
            return Run(f"width{width}/tokens{steps * in_step}", arguments, point)

        runs = [run(steps, {"checkpoint.keep_every": part})]
        for start in range(part, part * _PARTS, part):
            shorter = math.ceil(start / (1 - schedule.decay_share))
            origin = f"{self._output / runs[0].name}@{start}"
            runs.append(run(shorter, {"train.tokens": shorter * in_step, "resume_from": origin}))
        return runs

    def result(self, run: Run) -> Point | None:
        """With its held-out loss, once it has finished."""
        trial = read_trial(self._output / run.name)
        if not (trial and trial.splits):
            return None
        loss = trial.results["dev"].get("mask_loss", trial.score)
        return dataclasses.replace(run.point, loss=loss)

    def _draft(self, keys: dict[str, int]) -> Draft:
        return Draft(grid.config_of([*self.arguments, *self._own, *_flags(keys)]))

    def _size(self, width: int) -> float:
        """The FLOPs of training on one token."""
        draft = self._draft({"model.width": width})
        with process.quiet_logger("bert_jax"):
            source = TASK_KINDS[draft.task].open_model(draft, None)
            task, (batch, *_) = outline(draft.locked(), source, 1, draft.code.build)
        return full_row_flops(task, batch) / batch["token_ids"].size


def _flags(keys: dict) -> list[str]:
    return [f"--config.{key}={value}" for key, value in keys.items()]


def _check(draft: Draft, flags: Sequence[str]) -> None:
    if draft.task != "pretrain" or draft["mode"] != "train" or draft["init"]:
        raise UserError("scale pre-trains from random weights. Use a config such as modern.")
    for key in _SET_HERE:
        if grid.is_flagged(key, flags):
            raise UserError(f"scale sets {key} itself. Use --widths and --tokens.")
    settings.check(draft)
    if draft["optimizer.schedule"] != "wsd" or not draft["optimizer.warmup_steps"]:
        raise UserError(
            "scale branches decays from a flat learning rate. Set optimizer.schedule=wsd and "
            "optimizer.warmup_steps, as modern does."
        )


def _records_of(draft: Draft) -> Records:
    config = draft.locked()
    if not (config.data.dir and (folders := pretrain_records.existing_folders(config))):
        raise UserError(
            "The losses of a ladder compare only on the same records. Make them once with bert-jax "
            f"vocab and bert-jax prepare --no-nsp {config.data.usual_flags}, and name them with "
            "--config.data.dir."
        )
    records = mixture.read(config, folders, open_tokenizer(config.vocab or folders[0]))
    if not records.dev:
        raise UserError(f"{config.data.dir} has no held-out split. Prepare it with --held-out.")
    return records
