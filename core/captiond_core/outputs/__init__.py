"""Writers of captions into users' directories and buckets: sidecars and manifests."""
