"""Compiles a train step for a TPU slice that is not there, and reads what the compiler says."""
