"""Fetches the files of a hub repository that its model needs, into the hub's own cache."""

from pathlib import Path

from ...notice import notify
from . import folder

# Seconds to wait for the hub's first answer, with a copy in the cache and without one.
_PATIENCE_WITH_COPY, _PATIENCE = 5, 20


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def fetch(repository: str, revision: str | None = None) -> Path:
    """The folder in the cache. snapshot_download is not used: its requests have no time limit."""
    from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache

    def get(name: str, at: str | None) -> Path:
        return Path(hf_hub_download(repository, name, revision=at))

    cached, listed = None, None
    try:
        if isinstance(config := try_to_load_from_cache(repository, folder.CONFIG, revision=revision), str):
            cached = Path(config).parent
        listed = model_info(repository, revision=revision, timeout=_PATIENCE_WITH_COPY if cached else _PATIENCE)
        names = {file.rfilename for file in listed.siblings or ()}
        folder.refuse_adapter(names, repository)
        snapshot = get(folder.CONFIG, listed.sha).parent
        if folder.WEIGHTS not in names and folder.INDEX in names:
            weights = folder.shards(get(folder.INDEX, snapshot.name))
        else:
            weights = [snapshot / folder.WEIGHTS]
        for name in names & {*folder.PROCESSOR_CONFIGS, *(path.name for path in weights)}:
            get(name, snapshot.name)
        if snapshot != cached:  # this points the branch in the cache at the commit, now that it is whole
            get(folder.CONFIG, revision)
        return snapshot
    except folder.AdapterError:
        raise
    except Exception as error:  # the hub's errors share no base class with those of its transport
        if cached and listed is None:
            if not constants.HF_HUB_OFFLINE:
                notify(f"The hub did not answer for {repository} ({_reason(error)}). Using the copy in its cache.")
            return cached
        if isinstance(error, PermissionError) and error.filename:
            raise PermissionError(
                f"Can't keep {repository} in {error.filename}. Point HF_HOME at a folder that you can write to."
            ) from error
        raise FileNotFoundError(
            f"There is no file {repository} or {repository}.pdparams, and the Hugging Face hub did not give it "
            f"({_reason(error)}). Behind a mirror, set HF_ENDPOINT."
        ) from error
