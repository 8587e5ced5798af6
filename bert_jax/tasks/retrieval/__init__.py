"""The tasks `embedding` and `reranker`."""
