"""What a run would need on a TPU slice: by arithmetic, or by asking the compiler."""
