"""The error type for datasets."""

from captiond_core.errors import CaptiondError, ErrorCode


class DatasetError(CaptiondError):
    """A caption file, split or image directory that cannot be used as a dataset."""

    def __init__(self, reason: str) -> None:
        super().__init__(ErrorCode.INVALID_DATASET, reason)
