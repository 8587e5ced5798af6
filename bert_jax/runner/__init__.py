"""From a config to results: where a run starts, whether it may resume, and what it writes."""
