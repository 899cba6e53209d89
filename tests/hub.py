"""Files from the Hugging Face hub, for tests that skip where it cannot be reached."""

import pytest
from huggingface_hub import hf_hub_download, parse_hf_uri
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def require_hub(address):
    """The local path of `hf://owner/repo/file`."""
    place = parse_hf_uri(address)
    try:
        return hf_hub_download(
            place.id, place.path_in_repo, repo_type=place.type, revision=place.revision
        )
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot fetch {address}: {type(error).__name__}")
