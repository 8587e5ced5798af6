"""Readers of labelled data: tables, SQuAD, CoNLL and tensorflow-datasets."""
