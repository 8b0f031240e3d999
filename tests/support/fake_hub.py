"""A loopback server for the subset of the Hugging Face hub API that downloads use."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import quote

from tests.support.http_server import StubHttpServer


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@contextmanager
def serve_hub(tmp_path, monkeypatch):
    """Yield a `FakeHub`, with HF_ENDPOINT set to its URL and HF_HOME to `tmp_path / "hf"`."""
    with FakeHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        for name in ("HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server


class FakeHub(StubHttpServer):
    def publish_commit(self, repository, files, *, ref="main", token=None, parent=None):
        """Serve `files`, a dict of name to bytes, as a child of `parent`. Return the commit id."""
        commit_id = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()

        def add_hub_route(path, body, **headers):
            def send_response(handler):
                if token and handler.headers.get("Authorization") != f"Bearer {token}":
                    return handler.send_reply(401, X_Error_Code="RepoNotFound")
                return handler.send_reply(200, body, X_Repo_Commit=commit_id, **headers)

            self.add_route(send_response, path=path)

        object_ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        model_info = {
            "id": repository,
            "sha": commit_id,
            "siblings": [{"rfilename": name} for name in files],
        }
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": object_ids[name]}
            for name, content in files.items()
        ]
        commit_fields = {
            "authors": [],
            "date": "2024-01-01T00:00:00.000Z",
            "title": "",
            "message": "",
        }
        history = [commit_fields | {"id": sha} for sha in (commit_id, parent) if sha]
        for revision in (quote(ref, safe=""), commit_id):
            add_hub_route(
                f"/api/models/{repository}/commits/{revision}", json.dumps(history).encode()
            )
            add_hub_route(
                f"/api/models/{repository}/revision/{revision}", json.dumps(model_info).encode()
            )
            add_hub_route(f"/api/models/{repository}/tree/{revision}", json.dumps(tree).encode())
            for name, content in files.items():
                add_hub_route(
                    f"/{repository}/resolve/{revision}/{name}",
                    content,
                    ETag=f'"{object_ids[name]}"',
                )
        if ref == "main":
            add_hub_route(f"/api/models/{repository}", json.dumps(model_info).encode())
            self.open_pull_requests(repository)
        return commit_id

    def open_pull_requests(self, repository, *authors):
        """Open one pull request for each of `authors`, numbered from 1."""
        discussions = [
            {
                "num": pull_request_number,
                "title": "Adding `safetensors` variant of this model",
                "author": {"name": author},
                "createdAt": "2024-01-01T00:00:00.000Z",
                "status": "open",
                "isPullRequest": True,
                "repo": {"name": repository, "type": "model"},
            }
            for pull_request_number, author in enumerate(authors, start=1)
        ]
        page = {"discussions": discussions, "count": len(discussions), "start": 0}
        self.add_route(json.dumps(page).encode(), path=f"/api/models/{repository}/discussions")
