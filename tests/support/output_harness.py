"""A temporary directory and an in-memory digest store, for testing output writers directly."""

from types import SimpleNamespace

from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.outputs.factory import OutputWriters
from captiond_core.schemas.bulk import BulkJobSpec
from captiond_core.settings import Settings

# An XMP packet with a rating and a keyword, and a placeholder for further fields.
XMP_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
  xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:subject><rdf:Bag><rdf:li>Zoë</rdf:li></rdf:Bag></dc:subject>{}
</rdf:Description></rdf:RDF></x:xmpmeta>"""


class InMemoryDigestStore:
    def __init__(self):
        self._digests = {}

    def get(self, keys):
        return {key: self._digests[key] for key in keys if key in self._digests}

    def has_digest(self, content_digest):
        return any(content_digest in digests for digests in self._digests.values())

    def put(self, digests):
        self._digests |= digests


class OutputHarness:
    """Indexing by file name reads or writes that file's text."""

    def __init__(self, path):
        self.path = path
        self.digest_store = InMemoryDigestStore()
        self._allowlist = PathAllowlist([str(path)], Settings(home=path / "home"))

    def __getitem__(self, name):
        return (self.path / name).read_text()

    def __setitem__(self, name, text):
        (self.path / name).write_text(text)

    def list_names(self):
        return sorted(path.name for path in self.path.iterdir())

    def create_writers(self, source, former_sources=(), **spec_fields):
        spec = BulkJobSpec(source=str(source), **spec_fields)
        former_locations = list(map(str, former_sources))
        return OutputWriters(spec, self._allowlist, self.digest_store, former_locations)

    def write_sidecars(self, captions, *, overwrite=False, **sidecar_options):
        """Create an image for each name in `captions`, write the sidecars and return the report."""
        for name in captions:
            (self.path / name).write_bytes(b"pixels")
        writers = self.create_writers(self.path, sidecars=sidecar_options, overwrite=overwrite)
        report = writers.create_sidecar_writer().write_items(
            make_captioned_image(self.path / name, caption) for name, caption in captions.items()
        )
        assert all((self.path / name).read_bytes() == b"pixels" for name in captions)
        return report


def make_captioned_image(path, caption, model_caption=None):
    return SimpleNamespace(source=str(path), caption=caption, model_caption=model_caption)
