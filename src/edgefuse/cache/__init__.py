"""The disk cache. It is disposable: whatever is missing, damaged or stale is built again."""

from edgefuse.cache.codec import Codec
from edgefuse.cache.keys import key_of
from edgefuse.cache.store import Store, open_store

__all__ = ["Codec", "Store", "key_of", "open_store"]
