"""Just enough of the Hugging Face Hub, on loopback, for the real client to push to and load from."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_good" + "x" * 30
COMMIT = "c0ffee" + "0" * 34


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.blobs, self.created, self.refusals = {}, {}, [], 0  # all repositories show the same files
        self.private = {}  # whether each repository is, by its id; one that is not here exists once there are files
        self.account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.may_write = True  # to repositories that exist


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if path.endswith("whoami-v2"):
            return self.send(hub.account) if "hf_good" in self.headers["Authorization"] else self.send({}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or hub.account['name']}/{asked['name']}"
            if repo in hub.private:
                return self.send({"error": "You already created this model repo", "url": f"{hub.url}/{repo}"}, 409)
            hub.created.append(asked)
            hub.private[repo] = asked.get("visibility") == "private"
            return self.send({"url": f"{hub.url}/{repo}"})
        if path.endswith("/auth-check/write"):
            return self.send({}, 200 if hub.may_write else 403)
        if path == "/api/validate-yaml":
            return self.send({})
        if "/preupload/" in path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular"
                for file in json.loads(body)["files"]
            }
            return self.send(
                {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}
            )
        if path.endswith("/objects/batch"):
            return self.send(
                {
                    "objects": [
                        item | {"actions": {"upload": {"href": f"{hub.url}/blob/{item['oid']}"}}}
                        for item in json.loads(body)["objects"]
                    ]
                }
            )
        if path.startswith("/blob/"):
            hub.blobs[path.removeprefix("/blob/")] = body
            return self.send({})
        if "/commit/" in path:
            if hub.refusals:
                hub.refusals -= 1
                return self.send({"error": "over quota"}, 403)
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "deletedFile":
                    del hub.files[value["path"]]
                elif "path" in value:
                    hub.files[value["path"]] = (
                        hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                    )
            return self.send({"commitUrl": f"{hub.url}/me/tuned/commit/{COMMIT}", "commitOid": COMMIT})
        if "/tree/" in path:
            listed = hub.files if re.search(r"/tree/\w+/?$", path) else {}
            return self.send(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in listed.items()
                ]
            )
        if path.startswith("/api/"):
            repo = "/".join(path.split("/")[3:5])
            if repo not in hub.private and not hub.files:
                return self.send({"error": "Repository not found"}, 404, "RepoNotFound")
            siblings = [{"rfilename": name} for name in hub.files]
            return self.send({"id": repo, "sha": COMMIT, "private": hub.private.get(repo, False), "siblings": siblings})
        name = re.sub(r".*/resolve/\w+/", "", path)
        return self.send(hub.files[name]) if name in hub.files else self.send({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, content, status=200, missing="EntryNotFound"):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(data), "ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": missing} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *arguments):
        pass
