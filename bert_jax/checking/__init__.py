"""`bert-jax check`: tries each part of a run on the real hardware, before the run is paid for."""
