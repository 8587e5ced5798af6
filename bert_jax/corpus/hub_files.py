"""The files of a data set on the Hugging Face Hub, which are streamed and never stored."""

import contextlib
import fnmatch
import glob
import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from bert_jax.errors import UserError

PREFIX = "hf://"

_NAME = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)
_DATA = re.compile(r"\.(parquet|jsonl?|txt|xml|tar|zip|gz|bz2|xz|zst)$")
# Each block is one request, and the Hub limits their rate.
_BLOCK_BYTES = 2**24
# The limits are counted over five minutes.
_WAITS = 2, 8, 30, 90, 180


def find(name: str) -> dict[str, int]:
    """The size of each file that matches, by a name that has the commit in it."""
    import huggingface_hub as hub

    if not (parts := _NAME.fullmatch(name)):
        raise UserError(
            f"{name} is not of the form hf://datasets/ORG/NAME@REVISION/FOLDER_OR_GLOB."
        )
    repository, revision, wanted = (
        parts[1],
        parts[2],
        list(filter(None, (parts[3] or "").split("/"))),
    )
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), wanted))
    folder = "/".join(fixed[:-1] if fixed == wanted and _DATA.search(name) else fixed)
    with _explained(name):
        api = hub.HfApi()
        commit = _patiently(api.dataset_info, repository, revision=revision, expand=["sha"]).sha
        listed = api.list_repo_tree(
            repository, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        sizes = {each.path: each.size for each in listed if isinstance(each, hub.RepoFile)}
    found = [x for x in sorted(sizes) if _DATA.search(x) and _matches(x.split("/"), wanted)]
    if not found:
        raise UserError(f"{name} matches no file of data. Check the path on the data set's page.")
    return {f"{PREFIX}datasets/{repository}@{commit}/{path}": sizes[path] for path in found}


def revision_of(file: str) -> str:
    """ORG/NAME@COMMIT, of a name that `find` gave."""
    return "/".join(file.split("/")[3:5])


@contextlib.contextmanager
def opened(file: str) -> Iterator[Any]:
    """The client waits when the Hub limits its rate, and tries a failed request five more times."""
    import huggingface_hub as hub

    system = hub.HfFileSystem()
    with _explained(file), _patiently(system.open, file, "rb", block_size=_BLOCK_BYTES) as stream:
        yield stream


def _patiently(request: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For the requests that the client does not try again by itself."""
    from huggingface_hub import errors

    for seconds in _WAITS:
        try:
            return request(*arguments, **keywords)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (429, 500, 502, 503, 504):
                raise
        time.sleep(seconds)
    return request(*arguments, **keywords)


def _matches(path: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder takes all that is in it."""
    if not (path and pattern):
        return not pattern
    if pattern[0] == "**":
        return any(_matches(path[i:], pattern[1:]) for i in range(len(path)))
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    log_in = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Ask for access on its page, and {log_in}.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no such revision. Name a branch, a tag or a commit.") from None
    except errors.EntryNotFoundError:
        raise UserError(f"{name} has no such folder. Check the data set's page.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"The Hub shows no data set {name}. If it is private, {log_in}.") from None
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"{name} could not be read from the Hub ({type(error).__name__}: {cause}). Run the "
            "command again: it keeps the files that it has finished."
        ) from None
