"""The marker structure of a JPEG file (ITU-T T.81, annex B)."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

END_MARKER = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_MARKERS = {0xC2, 0xCA}
_HUFFMAN_SEQUENTIAL_MARKERS = {0xC0, 0xC1}
_METADATA_MARKERS = frozenset({*range(0xE0, 0xF0), 0xFE})  # APP0 to APP15, and COM
_TABLE_MARKERS = {0xC4, 0xCC, 0xDB, 0xDD}  # DHT, DAC, DQT and DRI
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_SEARCH_BLOCK_BYTES = 2**18
_COEFFICIENT_COUNT = 64

_Bytes = NDArray[np.uint8]


class Scan(NamedTuple):
    component_ids: bytes
    first_coefficient: int
    last_coefficient: int
    lowest_bit: int


@dataclass
class Layout:
    frame_marker: int = 0
    component_ids: bytes = b""
    scans: list[Scan] = field(default_factory=list)
    end_offset: int = 0  # the end of the last scan's entropy-coded data
    # For each component, a bit mask of the coefficients whose last bit a scan has declared.
    final_coefficients: dict[int, int] = field(default_factory=dict)

    @property
    def has_gray_fill(self) -> bool:
        """Whether libjpeg fills the blocks that have no data with gray."""
        return self.frame_marker in _HUFFMAN_SEQUENTIAL_MARKERS

    @property
    def has_all_luminance_bits(self) -> bool:
        return self._has_all_coefficients(self.component_ids[:1])

    @property
    def has_all_scans(self) -> bool:
        return self._has_all_coefficients(self.component_ids)

    def add_scan(self, header: bytes) -> None:
        first_coefficient, last_coefficient, bit_positions = header[-3:]
        if self.frame_marker not in _PROGRESSIVE_MARKERS:  # decoders ignore these fields
            first_coefficient, last_coefficient, bit_positions = 0, _COEFFICIENT_COUNT - 1, 0
        scan = Scan(header[1:-3:2], first_coefficient, last_coefficient, bit_positions & 0x0F)
        self.scans.append(scan)
        if scan.lowest_bit == 0:
            for component_id in scan.component_ids:
                mask = self.final_coefficients.get(component_id, 0)
                self.final_coefficients[component_id] = mask | (
                    (2 << last_coefficient) - (1 << first_coefficient)
                )

    def _has_all_coefficients(self, component_ids: bytes) -> bool:
        full_mask = 2**_COEFFICIENT_COUNT - 1
        return all(
            self.final_coefficients.get(component_id) == full_mask for component_id in component_ids
        )


def parse_layout(content: bytes) -> Layout:
    """Parse the scans until the frame is complete or the data is truncated."""
    layout = Layout()
    start_offset = len(content)
    for marker, start_offset, end_offset in _iterate_header_segments(content):
        if marker in _FRAME_MARKERS:
            layout.frame_marker = marker
            layout.component_ids = content[start_offset + 10 : end_offset : 3]
    while start_offset + 4 <= len(content) and content[start_offset] == 0xFF:
        marker = content[start_offset + 1]
        end_offset = _get_segment_end(content, start_offset)
        if marker == 0xFF:  # a fill byte
            start_offset += 1
        elif marker == _START_OF_SCAN and start_offset + 10 <= end_offset <= len(content):
            layout.add_scan(content[start_offset + 4 : end_offset])
            start_offset = _find_marker(content, end_offset, _is_scan_terminator)
            layout.end_offset = _skip_preceding_fill_bytes(content, start_offset)
            if layout.has_all_scans:
                break
        elif marker in _TABLE_MARKERS or marker in _METADATA_MARKERS:
            start_offset = end_offset
        else:
            break
    return layout


def extract_image_segments(content: bytes) -> Iterator[memoryview]:
    """Yield the tables, frame header and scans, without metadata, end marker or trailer."""
    for marker, start_offset, end_offset in _iterate_header_segments(content):
        if marker == _START_OF_SCAN:
            end_offset = _find_marker(content, start_offset, lambda codes: codes == END_MARKER[1])
        if marker not in _METADATA_MARKERS:
            yield memoryview(content)[start_offset:end_offset]


def _iterate_header_segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, start and end, up to and including the first scan header."""
    end_offset = 2
    while match := _SEGMENT_MARKER.search(content, end_offset):
        start_offset = match.start()
        end_offset = _get_segment_end(content, start_offset)
        yield content[start_offset + 1], start_offset, end_offset
        if content[start_offset + 1] == _START_OF_SCAN:
            break


def _get_segment_end(content: bytes, start_offset: int) -> int:
    return start_offset + 2 + int.from_bytes(content[start_offset + 2 : start_offset + 4])


def _skip_preceding_fill_bytes(content: bytes, offset: int) -> int:
    """Any number of 0xFF bytes can precede a marker, and erased flash memory reads as 0xFF."""
    return len(content[:offset].rstrip(b"\xff")) if content[offset - 1] == 0xFF else offset


def _is_scan_terminator(codes: _Bytes) -> NDArray[np.bool_]:
    """Every code ends a scan except stuffed zeros, fill bytes and restart markers."""
    return np.asarray((codes != 0) & (codes != 0xFF) & ((codes & 0xF8) != 0xD0))


def _find_marker(
    content: bytes, start_offset: int, predicate: Callable[[_Bytes], NDArray[np.bool_]]
) -> int:
    """Return the offset of the first marker whose code satisfies `predicate`, or `len(content)`.

    Uses numpy: `bytes.find` and `re` are several times slower, and would delay a scaled decode.
    """
    byte_values = np.frombuffer(content, np.uint8)
    for offset in range(start_offset, len(content), _SEARCH_BLOCK_BYTES):
        block = byte_values[offset : offset + _SEARCH_BLOCK_BYTES + 1]
        is_marker = (block[:-1] == 0xFF) & predicate(block[1:])
        if is_marker.any():
            return offset + int(is_marker.argmax())
    return len(content)
