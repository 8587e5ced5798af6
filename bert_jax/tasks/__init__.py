"""One file for each task, named as in `config.tasks.TASKS`, and what those files share.

A task's file has `build(config, source, workdir)`, which gives a `training.task.Task`, and
`outline(config, source, device_count)`, which gives the same without data, for `plan` and
`compile`. It may have `locate(draft)`, which fills in default data before a model is fetched, and
`choose(draft, source)`, for the unset keys that follow its data.
"""

import importlib
from typing import Any


def module_of(task: str) -> Any:
    return importlib.import_module(f"{__name__}.{task}")
