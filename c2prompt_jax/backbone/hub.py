"""Fetches a backbone's files from the Hugging Face Hub, and says what to do when it does not supply them."""

from pathlib import Path
from typing import Any

from c2prompt_jax.base.errors import C2PromptError

CHOICES = "Give a Hub name, a folder with config.json and model.safetensors, random:tiny or random:vit_b16."


class UnreachableError(C2PromptError):
    """The file is not cached, and the Hub gave no reason."""


def is_cached(name: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, file, revision=revision), str)


def fetch(name: str, file: str, revision: str | None) -> Path | None:
    """None if the repository has no such file.

    A cached answer is used as it is, so that a run needs the network once and its weights never change under it.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(name, file, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError as error:
        raise C2PromptError(
            f"backbone.name is {name!r}, a gated repository. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN to a token of that account."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UnreachableError(
            f"backbone.name is {name!r}, which is not cached, and the Hugging Face Hub has no such public repository. "
            f"For a private one, run `hf auth login` or set HF_TOKEN. {CHOICES}"
        ) from error
    except Exception as error:  # The Hub's client raises those of whichever HTTP library it uses.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        if 429 in (_status(error), _status(error.__cause__)):
            raise C2PromptError(
                f"The Hugging Face Hub limits this machine's requests, so it did not supply {name}. Wait five minutes "
                "and run the command again. The limit is higher after `hf auth login`, or with HF_TOKEN set."
            ) from error
        raise UnreachableError(
            f"backbone.name is {name!r}, but its {file} is not cached and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name and the network. {CHOICES}"
        ) from error


def _status(error: Any) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
