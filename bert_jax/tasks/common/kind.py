"""What each task declares to the runner. Its keys are in `config/tasks.py`."""

import dataclasses
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.io.memory import InMemory
from bert_jax.storage.source import Source
from bert_jax.tasks.common.starting_model import named_or_random
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.task import Outline, Task

# It takes the resolved config, the model to start from, and the workdir.
Builder = Callable[[ConfigDict, Source, epath.Path], Task]
LearnVocabulary = Callable[[ConfigDict, epath.Path], Tokenizer | None]


@dataclasses.dataclass(frozen=True)
class TaskKind:
    build: Builder
    # The same without data, for so many devices. `plan`, `compile` and `check` use it.
    outline: Callable[[ConfigDict, Source, int], Outline]
    # Fills in default data, and refuses what it can before a model is fetched.
    locate: Callable[[Draft], None] = lambda draft: None
    # Gives random weights a tokenizer, where the config leads to none.
    learn_vocabulary: LearnVocabulary = lambda config, workdir: None
    # Takes that tokenizer, and gives the model to start from.
    open_model: Callable[[Draft, Tokenizer | None], Source] = named_or_random
    # Sets the unset keys that follow its texts.
    choose: Callable[[Draft, Source], None] = lambda draft, source: None
    # For a task on the user's own data, the rules for its rate and its length of training.
    budget: Callable[[Draft, Source], rules.Budget | None] = lambda draft, source: None
    # How examples from memory become one of its files. None: it reads only its own files.
    in_memory: InMemory | None = None
    # Whether it reads examples for a head, and not records.
    fine_tunes: bool = True
    # Whether `bert-jax errors` reads its predictions.
    lists_mistakes: bool = False
