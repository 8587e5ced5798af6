"""What `bert_jax.load` returns."""
