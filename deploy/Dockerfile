# From the repository's root: docker build --file deploy/Dockerfile --tag captiond .
FROM python:3.13-slim

# World-writable, so that a new volume works with any container UID.
RUN useradd --uid 1000 captiond && install --directory --mode 1777 /data /cache
RUN --mount=target=/source pip install --no-cache-dir --constraint /source/constraints.txt /source

ENV USER=captiond HOME=/data CAPTIOND_HOME=/data XDG_CACHE_HOME=/cache
USER 1000:1000
WORKDIR /data
EXPOSE 8000
CMD ["captiond", "serve", "--host", "0.0.0.0"]
