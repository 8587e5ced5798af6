"""One file for each task, named as in `config.tasks.TASKS`, and what those files share.

A task's file has `build(config, source, workdir)`, which gives a `training.task.Task`, and
`outline(config, source, device_count)`, which gives the same without data, for `plan` and
`compile`. It may also have these, for the keys that are unset:

- `locate(draft)` fills in default data, before a model is fetched.
- `choose(draft, source)` sets those that follow its texts.
- `budget(draft, source)` gives the `config.rules.Budget` of a task for the user's own data.
"""

import importlib
from typing import Any


def module_of(task: str) -> Any:
    return importlib.import_module(f"{__name__}.{task}")
