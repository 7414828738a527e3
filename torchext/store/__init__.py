"""The cache, packs and remotes. Bytes only: nothing that is read here is run here."""

from torchext.store.cache import Cache
from torchext.store.manifest import Manifest
from torchext.store.pack import Pack
from torchext.store.tiers import Store, open_pack, open_tier
from torchext.store.writing import check_output, write_pack

__all__ = [
    "Cache",
    "Manifest",
    "Pack",
    "Store",
    "check_output",
    "open_pack",
    "open_tier",
    "write_pack",
]
