"""The task `ner`."""
