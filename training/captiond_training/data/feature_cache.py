"""An on-disk cache of a frozen encoder's output for each image."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiond_core.atomic_write import write_atomically
from captiond_core.settings import Settings


class FeatureCache:
    """Shared across runs, so `encoder_id` must identify all encoder inputs except the image."""

    def __init__(self, encoder_id: str, settings: Settings) -> None:
        self._directory = settings.cache_dir / "features" / encoder_id
        self._directory.mkdir(parents=True, exist_ok=True)

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).is_file()

    def __getitem__(self, key: str) -> NDArray[np.float16]:
        return np.asarray(np.load(self._get_path(key)))

    def __setitem__(self, key: str, features: NDArray[Any]) -> None:
        # The features derive from the user's images, so only the owner may read them.
        with write_atomically(self._get_path(key), mode=0o600) as file:
            np.save(file, features.astype(np.float16))

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.npy"
