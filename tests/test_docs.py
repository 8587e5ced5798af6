import pathlib

import pytest

import bert_jax
from bert_jax.config import checked, flatten

ROOT = pathlib.Path(__file__).parent.parent


@pytest.mark.parametrize(
    "file", sorted((ROOT / "configs").glob("*.py")), ids=lambda file: file.stem
)
def test_every_key_of_every_config_is_in_the_manual(file):
    manual = (ROOT / "docs" / "config.md").read_text()
    keys = flatten(checked(bert_jax.get_config(f"{file}{':bert' * (file.stem == 'ablation')}")))
    assert [key for key in keys if f"`{key}`" not in manual] == []
