"""`python -m bert_jax` is the `bert-jax` command."""

import sys

from bert_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
