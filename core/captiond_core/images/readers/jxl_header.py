"""The image header of JPEG XL (ISO/IEC 18181-1), which imagecodecs does not report."""

from dataclasses import dataclass

from captiond_core.images.hdr import Cicp

_SIGNATURE = b"\xff\x0a"
_MAX_HEADER_BYTES = 2**14
_ASPECT_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))

# A U32 field starts with two bits that select one of four (bit count, offset) pairs.
_Distribution = tuple[tuple[int, int], ...]
_ENUM = ((0, 0), (0, 1), (4, 2), (6, 18))
_EXTENT = ((9, 1), (13, 1), (18, 1), (30, 1))
_PREVIEW_EXTENT = ((6, 1), (8, 65), (10, 321), (12, 1345))
_PREVIEW_EIGHTHS = ((0, 16), (0, 32), (5, 1), (9, 33))
_TICKS_NUMERATOR = ((0, 100), (0, 1000), (10, 1), (30, 1))
_TICKS_DENOMINATOR = ((0, 1), (0, 1001), (8, 1), (10, 1))
_LOOP_COUNT = ((0, 0), (3, 0), (16, 0), (32, 0))
_INTEGER_DEPTH = ((0, 8), (0, 10), (0, 12), (6, 1))
_FLOAT_DEPTH = ((0, 32), (0, 16), (0, 24), (6, 1))
_CHANNEL_COUNT = ((0, 0), (0, 1), (4, 2), (12, 1))
_CHANNEL_SHIFT = ((0, 0), (0, 3), (0, 4), (3, 1))
_NAME_LENGTH = ((0, 0), (4, 0), (5, 16), (10, 48))
_CFA_INDEX = ((0, 1), (2, 0), (4, 3), (8, 19))
_CHROMATICITY = ((19, 0), (19, 2**19), (20, 2**20), (21, 2**21))

_ALPHA, _SPOT_COLOR, _CFA = 0, 2, 5  # channel types
_GRAY, _XYB = 1, 2  # color spaces
_CUSTOM = 2  # a white point or primaries
_LINEAR = 8  # a transfer function


@dataclass
class Header:
    size: tuple[int, int]
    orientation: int = 1
    is_animated: bool = False
    bit_depth: int = 8
    extra_channel_types: tuple[int, ...] = ()
    is_gray: bool = False
    is_linear: bool = False  # whether libjxl returns linear samples
    cicp: Cicp | None = None

    @property
    def channel_count(self) -> int:
        return (1 if self.is_gray else 3) + len(self.extra_channel_types)

    @property
    def alpha_index(self) -> int | None:
        if _ALPHA not in self.extra_channel_types:
            return None
        return (1 if self.is_gray else 3) + self.extra_channel_types.index(_ALPHA)


class _BitReader:
    def __init__(self, codestream: bytes) -> None:
        self._bits = int.from_bytes(codestream, "little")

    def read_bits(self, bit_count: int = 1) -> int:
        value = self._bits & ((1 << bit_count) - 1)
        self._bits >>= bit_count
        return value

    def read_u32(self, distribution: _Distribution) -> int:
        bit_count, offset = distribution[self.read_bits(2)]
        return self.read_bits(bit_count) + offset


def parse_header(content: bytes) -> Header:
    reader = _BitReader(_read_codestream_start(content).removeprefix(_SIGNATURE))
    header = Header(_read_size(reader))
    if reader.read_bits():  # all_default
        return header
    if reader.read_bits():  # extra_fields
        header.orientation = reader.read_bits(3) + 1
        _skip_alternative_sizes(reader)
        header.is_animated = bool(reader.read_bits())
    if header.is_animated:
        _skip_animation(reader)
    header.bit_depth = _read_bit_depth(reader)
    reader.read_bits()  # modular_16_bit_buffers
    extra_channel_count = reader.read_u32(_CHANNEL_COUNT)
    header.extra_channel_types = tuple(
        _read_channel_type(reader) for _ in range(extra_channel_count)
    )
    _read_color_encoding(reader, header)
    return header


def _read_codestream_start(content: bytes) -> bytes:
    """In a container, the codestream is a `jxlc` box or a series of `jxlp` boxes."""
    if content.startswith(_SIGNATURE):
        return content[:_MAX_HEADER_BYTES]
    codestream = b""
    offset = 0
    while offset < len(content) and len(codestream) < _MAX_HEADER_BYTES:
        box_size = int.from_bytes(content[offset : offset + 4])
        box_type = content[offset + 4 : offset + 8]
        payload_offset = offset + 8
        if box_size == 1:
            box_size = int.from_bytes(content[payload_offset : payload_offset + 8])
            payload_offset += 8
        offset = max(payload_offset, offset + box_size) if box_size else len(content)
        if box_type == b"jxlp":
            payload_offset += 4  # skip the box's sequence number
        if box_type in {b"jxlc", b"jxlp"}:
            codestream += content[payload_offset : min(offset, payload_offset + _MAX_HEADER_BYTES)]
    return codestream


def _read_size(reader: _BitReader) -> tuple[int, int]:
    is_small = reader.read_bits()

    def read_extent() -> int:
        return 8 * (reader.read_bits(5) + 1) if is_small else reader.read_u32(_EXTENT)

    height = read_extent()
    if ratio_code := reader.read_bits(3):
        numerator, denominator = _ASPECT_RATIOS[ratio_code - 1]
        return height * numerator // denominator, height
    return read_extent(), height


def _skip_alternative_sizes(reader: _BitReader) -> None:
    if reader.read_bits():  # have_intrinsic_size
        _read_size(reader)
    if reader.read_bits():  # have_preview
        distribution = _PREVIEW_EIGHTHS if reader.read_bits() else _PREVIEW_EXTENT
        reader.read_u32(distribution)
        if not reader.read_bits(3):  # ratio
            reader.read_u32(distribution)


def _skip_animation(reader: _BitReader) -> None:
    for distribution in (_TICKS_NUMERATOR, _TICKS_DENOMINATOR, _LOOP_COUNT):
        reader.read_u32(distribution)
    reader.read_bits()  # have_timecodes


def _read_bit_depth(reader: _BitReader) -> int:
    if not reader.read_bits():  # float_sample
        return reader.read_u32(_INTEGER_DEPTH)
    bit_depth = reader.read_u32(_FLOAT_DEPTH)
    reader.read_bits(4)  # exponent_bits
    return bit_depth


def _read_channel_type(reader: _BitReader) -> int:
    if reader.read_bits():  # all_default
        return _ALPHA
    channel_type = reader.read_u32(_ENUM)
    _read_bit_depth(reader)
    reader.read_u32(_CHANNEL_SHIFT)
    reader.read_bits(8 * reader.read_u32(_NAME_LENGTH))
    if channel_type == _ALPHA:
        reader.read_bits()  # alpha_associated
    elif channel_type == _SPOT_COLOR:
        reader.read_bits(4 * 16)
    elif channel_type == _CFA:
        reader.read_u32(_CFA_INDEX)
    return channel_type


def _read_color_encoding(reader: _BitReader, header: Header) -> None:
    is_xyb_encoded = bool(reader.read_bits())
    if reader.read_bits():  # all_default, which is sRGB
        return
    has_icc_profile = reader.read_bits()
    color_space = reader.read_u32(_ENUM)
    header.is_gray = color_space == _GRAY
    if has_icc_profile or color_space == _XYB:
        # Without a color management system, libjxl converts XYB to linear sRGB.
        header.is_linear = is_xyb_encoded
        return
    _read_chromaticities(reader, point_count=1)
    primaries = 1 if header.is_gray else _read_chromaticities(reader, point_count=3)
    if not reader.read_bits():  # have_gamma
        header.cicp = Cicp(primaries, reader.read_u32(_ENUM))
        header.is_linear = header.cicp.transfer == _LINEAR


def _read_chromaticities(reader: _BitReader, *, point_count: int) -> int:
    enum_value = reader.read_u32(_ENUM)
    if enum_value == _CUSTOM:
        for _ in range(2 * point_count):
            reader.read_u32(_CHROMATICITY)
    return enum_value
