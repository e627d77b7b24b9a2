"""As much of the Hugging Face Hub as its real client needs to publish and download, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "t" * 34


class Loopback(ThreadingHTTPServer):
    """Subclasses give `answer(method, path, headers, body) -> (status, content[, headers])`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []  # every request's body
        self.refuse_uploads = self.cut_downloads = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def download(self, content, headers=None):
        """With `cut_downloads`, the connection closes half-way through any file that isn't JSON."""
        sent = content[: len(content) // 2] if self.cut_downloads and content[:2] != b"{\n" else content
        return 200, sent, {"Content-Length": len(content), **(headers or {})}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(body)
        status, content, *more = self.server.answer(self.command, self.path.split("?")[0], self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(more[0] if more else {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


class HubMock(Loopback):
    def __init__(self):
        super().__init__()
        self.private = {}  # by repository
        self.commits = {}  # by repository: {commit hash: {file name: content}}, oldest first
        self.large_files = {}
        self.role = "write"
        self.scopes = {}  # of a fine-grained token: the permissions, by namespace or repository
        self.orgs = {}  # the account's role in each

    def files(self, repo):
        return next(reversed(self.commits[repo].values()), {})

    def commit(self, repo, files):
        self.private.setdefault(repo, False)
        history = self.commits.setdefault(repo, {})
        name = hashlib.sha1(f"{repo} {len(history)}".encode()).hexdigest()
        history[name] = self.files(repo) | files
        return name

    def answer(self, method, path, headers, body):
        logged_in = headers.get("Authorization") == f"Bearer {TOKEN}"
        if match := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path):
            return self._resolve(*match.groups(), logged_in)
        if method == "PUT":
            self.large_files[path.rpartition("/")[2]] = body
            return 200, {}
        if not logged_in:
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/whoami-v2":
            scoped = [{"entity": {"name": name}, "permissions": may} for name, may in self.scopes.items()]
            token = {"role": self.role} | ({"fineGrained": {"scoped": scoped}} if scoped else {})
            orgs = [{"name": name, "roleInOrg": role} for name, role in self.orgs.items()]
            return 200, {"name": "me", "orgs": orgs, "auth": {"accessToken": token}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            if repo in self.commits:
                return 409, {"error": "You already created this model repo", "url": f"{self.url}/{repo}"}
            self.private[repo] = request.get("private") or request.get("visibility") == "private"
            self.commits[repo] = {}
            return 200, {"url": f"{self.url}/{repo}"}
        if match := re.fullmatch(r"/api/models/(.+)/revision/main", path):  # asked by clients before 1.0
            return 200, {"id": match[1], "xetEnabled": False}
        if path.endswith("/preupload/main"):
            modes = {
                f["path"]: "lfs" if "safetensors" in f["path"] else "regular"
                for f in json.loads(body)["files"]
            }
            return 200, {
                "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            }
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{self.url}/storage/{item['oid']}"}}
            return 200, {"transfer": "basic", "objects": objects}
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            return self._commit(match[1], body)
        return 404, {"error": f"the mock has no {path}"}

    def _commit(self, repo, body):
        if self.refuse_uploads:
            return 403, {"error": "Private repository storage limit reached"}
        files = {}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.large_files[line["value"]["oid"]]
        name = self.commit(repo, files)
        return 200, {"commitOid": name, "commitUrl": f"{self.url}/{repo}/commit/{name}"}

    def _resolve(self, repo, revision, name, logged_in):
        if repo not in self.commits or (self.private[repo] and not logged_in):
            return 404 if logged_in else 401, {}, {"X-Error-Code": "RepoNotFound"}
        history = self.commits[repo]
        revision = next(reversed(history), None) if revision == "main" else revision
        if revision not in history:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        if (content := history[revision].get(name)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}
        return self.download(
            content, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": revision}
        )
