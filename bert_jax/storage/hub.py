"""Downloads the files of a model on the Hugging Face Hub, which `ORG/NAME[@REVISION]` names."""

import re
from collections.abc import Sequence

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.runtime import process

# A revision is a branch, a tag, a commit or `refs/pr/N`.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")


def could_be_model(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not name.endswith(".txt")


def download(name: str, patterns: Sequence[str], forms: Sequence[Sequence[str]] = ()) -> epath.Path:
    """Fetches the files that match, and gives the model's folder in the local cache.

    Of the `forms` of its weights, it fetches the first that the model has.
    """
    repository, _, revision = name.partition("@")
    try:
        with process.quiet_logger("huggingface_hub"):
            return _snapshot(repository, revision or None, patterns, forms)
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise UserError(_explained(error, name)) from None


def _snapshot(
    repository: str, revision: str | None, patterns: Sequence[str], forms: Sequence[Sequence[str]]
) -> epath.Path:
    import huggingface_hub as hub

    try:
        for form in forms or [()]:
            wanted = [*patterns, *form]
            folder = hub.snapshot_download(repository, revision=revision, allow_patterns=wanted)
            # If it cannot list the files, the client gives what is cached: perhaps a tokenizer.
            if any(paths.matching(epath.Path(folder), each) for each in form[:2] or patterns):
                return epath.Path(folder)
    except hub.errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, hub.errors.HfHubHTTPError):
            raise
    # A mirror of the Hub may list a model's files by branch only, and not by commit.
    listed = hub.list_repo_files(repository, revision=revision)

    def matching(some: Sequence[str]) -> list[str]:
        return list(hub.utils.filter_repo_objects(listed, allow_patterns=list(some)))

    if not (files := matching(patterns) + next(filter(None, map(matching, forms)), [])):
        raise FileNotFoundError("it has no config.json, tokenizer or weights")
    downloaded = [hub.hf_hub_download(repository, file, revision=revision) for file in files]
    return epath.Path(downloaded[0].removesuffix(files[0]))


def _explained(error: Exception, name: str) -> str:
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    log_in = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{repository} has no revision {revision} on the Hugging Face Hub. After the @, name "
            "one of its branches, tags or commits, or refs/pr/N for a pull request."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Ask for access on its page on the Hugging Face Hub, and "
            f"then {log_in}."
        )
    # The Hub does not tell a stranger whether a repository is private or missing.
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is not a folder here, and the Hugging Face Hub shows no such model. "
            f"Check the spelling. If the model is private, {log_in}."
        )
    if isinstance(error.__cause__, errors.HfHubHTTPError):  # The client words it as an outage.
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        remedy = f"Check the spelling. If the model is private or gated, {log_in}."
    else:
        remedy = "Check the spelling and the network."
    first_line = str(error).strip().partition("\n")[0][:200]
    return (
        f"{name} is not a folder here, and could not be downloaded from the Hugging Face "
        f"Hub ({type(error).__name__}: {first_line}). {remedy}"
    )
