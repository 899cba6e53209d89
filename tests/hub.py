"""Files from the Hugging Face hub, for tests that skip where it cannot be reached."""

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def require_hub(address):
    """The local path of `hf://owner/repo/file`."""
    owner, repository, name = address.removeprefix("hf://").split("/", 2)
    try:
        return hf_hub_download(f"{owner}/{repository}", name)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot fetch {address}: {type(error).__name__}")
