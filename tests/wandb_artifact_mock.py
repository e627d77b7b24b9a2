"""As much of W&B as its real client needs to log and download an artifact, on loopback."""

import gzip
import json
import re

from hub_mock import Loopback

API_KEY = "k" * 40


class ArtifactMock(Loopback):
    def __init__(self):
        super().__init__()
        self.artifacts = []  # CreateArtifact's input; the position is the id
        self.aliases = {}  # "entity/project/name:alias" -> id, once committed
        self.stored = {}  # by URL path

    def files(self, path):
        prefix = f"/storage/{self.aliases[path]}/"
        return {url.removeprefix(prefix): data for url, data in self.stored.items() if url.startswith(prefix)}

    def answer(self, method, path, headers, body):
        if headers.get("Content-Encoding") == "gzip":
            self.received.append(body := gzip.decompress(body))
        if method == "PUT":
            if self.refuse_uploads:
                return 403, {"error": "storage limit reached"}
            self.stored[path] = body
            return 200, {}
        if method == "GET":
            content = self.stored.get(path)
            return self.download(content) if content else (404, {})
        if path != "/graphql":
            return 200, {}
        request = json.loads(body)
        operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        variables = request.get("variables") or {}
        return 200, {"data": self._graphql(operation, variables.get("input") or variables)}

    def _graphql(self, operation, given):
        match operation:
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                user = {"id": "u", "entity": "me", "username": "me", "name": "me", "flags": "{}"}
                rest = {"email": None, "admin": False, "deletedAt": None, "apiKeys": {"edges": []}}
                return {"viewer": {**user, **rest, "teams": {"edges": []}}}
            case "UpsertBucket":
                project = {
                    "id": "p",
                    "name": given["project"],
                    "entity": {"id": "e", "name": given["entity"]},
                }
                run = {"id": "r", "name": given["name"], "displayName": "run", "project": project}
                return {"upsertBucket": {"bucket": run, "inserted": True}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/run/{name}"} for name in given["files"]]
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self.artifacts.append(given)
                pending = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": pending}}
            case "CreateArtifactManifest" | "UpdateArtifactManifest":
                key = given.get("artifactID") or given["artifactManifestID"]
                file = {"id": "f", "uploadUrl": f"{self.url}/manifest/{key}", "uploadHeaders": []}
                return {operation[0].lower() + operation[1:]: {"artifactManifest": {"id": key, "file": file}}}
            case "CreateArtifactFiles":
                urls = [f"{self.url}/storage/{f['artifactID']}/{f['name']}" for f in given["artifactFiles"]]
                edges = [
                    {"node": {"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": "0"}}} for url in urls
                ]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "CommitArtifact":
                made = self.artifacts[int(given["artifactID"])]
                collection = f"{made['entityName']}/{made['projectName']}/{made['artifactCollectionName']}"
                for alias in [f"v{given['artifactID']}", *(alias["alias"] for alias in made["aliases"])]:
                    self.aliases[f"{collection}:{alias}"] = given["artifactID"]
                return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": made["digest"]}}}
            case "ArtifactByID" | "FetchArtifactManifest" | "GetArtifactFileUrls":
                return {"artifact": self._artifact(given["id"])}
            case "ArtifactMembershipByName":
                key = self.aliases.get("{entity}/{project}/{name}".format(**given))
                return {"project": {"artifactCollectionMembership": key and self._membership(key)}}
            case "GetArtifactMembershipFileUrls":
                key = self.aliases["{entity}/{project}/{collection}:{alias}".format(**given)]
                membership = {"__typename": "ArtifactSequence", "artifactMembership": self._artifact(key)}
                return {"project": {"artifactCollection": membership}}
        return {"project": None, "serverInfo": {"features": []}}

    def _membership(self, key):
        artifact = self._artifact(key)
        parts = {"artifactCollection": artifact["artifactSequence"], "artifact": artifact}
        return artifact | parts | {"__typename": "ArtifactCollectionMembership"}

    def _artifact(self, key):
        made = self.artifacts[int(key)]
        project = {
            "id": "p",
            "internalId": "p",
            "name": made["projectName"],
            "entity": {"name": made["entityName"]},
        }
        urls = [url for url in self.stored if url.startswith(f"/storage/{key}/")]
        edges = [{"node": {"name": url.rpartition("/")[2], "directUrl": self.url + url}} for url in urls]
        return {
            **dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"]),
            "__typename": "Artifact",
            "id": key,
            "artifactSequence": {
                "__typename": "ArtifactSequence",
                "name": made["artifactCollectionName"],
                "project": project,
            },
            "versionIndex": int(key),
            "artifactType": {"name": made["artifactTypeName"]},
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "aliases": [],
            "state": "COMMITTED",
            "size": sum(len(self.stored[url]) for url in urls),
            "digest": made["digest"],
            "fileCount": len(urls),
            "createdAt": "2026-01-01T00:00:00",
            "currentManifest": {"file": {"directUrl": f"{self.url}/manifest/{key}"}},
            "files": {
                "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False},
                "edges": edges,
            },
        }
