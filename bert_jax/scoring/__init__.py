"""The official metrics of the tasks, in percent."""
