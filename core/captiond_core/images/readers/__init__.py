"""One reader for each decoding library. Each is imported when its format is first read."""
