"""Boilerplate text that cameras and programs write to description fields."""

import re

_MANUFACTURERS = (
    "agfa(photo)?|benq|canon|casio|dji|fuji(film)?|ge|gedsc|gopro|hp|jvc|kodak|konica( minolta)?"
    "|kyocera|leica|medion|minolta|nikon|olympus|om digital solutions|panasonic|pentax|polaroid"
    "|praktica|ricoh|rollei|samsung( techwin)?|sanyo|sharp|sigma|sony|toshiba|vivitar"
)
# Programs are listed by name, because a user may write "Created with love" or "Made by Anna".
_PROGRAMS = (
    r"(adobe )?(photoshop|illustrator|imageready|fireworks)|affinity (designer|photo)|canva"
    r"|coreldraw|fabric\.js|figma|(the )?gimp|gnuplot|graphviz|imagemagick|inkscape|krita"
    r"|matplotlib|paint\.net|pixelmator( pro)?|pixso|potrace|rapha[eë]l(?= \d+\.\d)"
    r"|sketch|sketchtool|snap(\.svg)?|svg-edit|svg\.js"
)
_VERSION = r"( (v?\d[\w.-]*|version|patchlevel|beta|cc|cs\d?|\([\d. ]+\)))*"
_SHOOTING_MODES = (
    "bmd|bsh|bst|btf|btr|bty|cof|dav|dig|edf|fbt|hdr|mde|nor|ptr|qrf|rbt|rhdr|rpt|sdr|smart"
)
_PATTERNS = (
    rf"({_MANUFACTURERS})( (digital( still)? camera|digital movie|camera pictures|dsc|csc|image))?",
    r"digital( still)? camera|dsc|default|my beautiful picture",
    r"exif_jpeg_\w+",
    r"dcim[\\/]\S+",  # action cameras and drones store the file's path
    r"<.*(samsung|digimax|kenox|vluu).*>|(digimax|kenox|vluu) .*/ ?samsung .*",
    # Huawei and Honor phones store the shooting mode, in lower case, and optional flags.
    rf"(?-i:({_SHOOTING_MODES})(_vivid)?|oz({_SHOOTING_MODES})([A-Z]{{2}})*(_vivid)?)",
    r"maker:\w+,date:[\d-]+,ver:\d+(,\w+:[\w-]*)*",
    r"(?-i:Screenshot|AppleMark)|binary comment|matlab handle graphics",
    # The optional character after the name is a trademark sign, in any encoding.
    rf"(created|generated|produced|(file )?written) (with|using|by) ({_PROGRAMS})[®™¨\ufffd]?"
    rf"{_VERSION}( on a mac)?\.?",
    r"lead technologies inc\. v[\d. ]*",
    r"processed with vsco(cam)?( with \w+ preset)?",
    # Scientific TIFF writers store the array's layout.
    r'imagej=\d.*|\{"shape": ?\[.*|(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<ome\b.*',
)
_BOILERPLATE = re.compile("|".join(f"(?:{pattern})" for pattern in _PATTERNS), re.IGNORECASE)


def is_boilerplate(text: str) -> bool:
    return _BOILERPLATE.fullmatch(" ".join(text.split())) is not None
