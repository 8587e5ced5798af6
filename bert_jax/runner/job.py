"""A run with all of its parts found, and its description in the workdir."""

import dataclasses

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import flatten
from bert_jax.config.loading import Code
from bert_jax.heads.embedding import with_pooling_of
from bert_jax.storage import workdir
from bert_jax.storage.source import Source
from bert_jax.training.task import Results, Task


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict
    folder: epath.Path
    mesh: Mesh
    source: Source
    task: Task
    # The run that the folder holds, if this one continues it.
    earlier: workdir.Description | None
    # The keys that the user set, and why some of the others have their values.
    given: tuple[str, ...] = ()
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    code: Code = Code()

    @property
    def results_file(self) -> epath.Path:
        return self.folder / workdir.RESULTS_FILE

    def write_results(self, results: Results) -> None:
        """Scores that this would replace or drop are kept."""
        before = paths.read_json(self.results_file) if self.results_file.exists() else {}
        if any(results.get(split) != scores for split, scores in before.items()):
            paths.keep_copy(self.results_file)
        paths.write_json(self.results_file, results)

    def describe(
        self, origins: dict[str, str] | None = None, permanent: tuple[int, ...] = ()
    ) -> None:
        """The description of another run that was here is kept."""
        task, config = self.task, self.config.to_dict()
        if self.earlier:
            config["resume_from"] = self.earlier.config.get("resume_from", "")
        elif self.results_file.exists() or (self.folder / workdir.METRICS_FILE).exists():
            other = workdir.read_description(self.folder)
            if other and flatten(other.config) != flatten(config):
                paths.keep_copy(self.folder / workdir.CONFIG_FILE)
        state, before = task.about.objective, self.source.objective
        longest_row, reaches = (
            state.longest_row or before.longest_row,
            state.reaches or before.reaches,
        )
        description = workdir.Description(
            config,
            task.encoder,
            with_pooling_of(task.head, self.source.head),
            dataclasses.replace(state, longest_row=longest_row, reaches=reaches),
            dict(task.notes),
            task.fingerprint,
            origins or {},
            permanent,
            self.given,
            self.reasons,
            task.about.main_score or task.best_by,
            task.about.dev_texts,
            self.code.fingerprint,
            self.source.revision,
        )
        workdir.write_description(self.folder, description, self.source.tokenizer)
        workdir.write_trained_texts(self.folder, task.about.trained_texts)
