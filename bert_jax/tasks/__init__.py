"""One file for each task. Each builds a `training.task.Task` from a config."""
