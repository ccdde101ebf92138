"""A loopback stand-in for W&B's server, for the real client to talk to."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(dict)
        self.history = defaultdict(dict)
        self.uploads = []
        self.requests = 0
        self.bodies = []
        self.stall_on = None
        self.refuse = False
        self.deleted = set()
        self.deleted_status = 409
        self.stuck = set()
        """The ids of runs that the server never answers about, in requests to `stuck_on`."""
        self.stuck_on = "file_stream"
        self.started = []
        """The project and id of each upload that began."""
        self.groups = {}
        """The group of each project and id."""
        self.summaries = {}
        self.failing = None
        """A status with which to answer the requests to `stuck_on`."""
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def delete(self, name):
        """W&B never takes a deleted run's id again."""
        self.deleted.add(name)
        self.runs.pop(name, None)
        self.history.pop(name, None)
        self.groups = {key: group for key, group in self.groups.items() if key[1] != name}
        self.started = [upload for upload in self.started if upload[1] != name]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that gave up are expected."""


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.uploads.append((self.path, self.body()))
        self.reply({})

    def do_POST(self):
        server, request = self.server, json.loads(self.body())
        server.requests += 1
        name = (request.get("variables") or {}).get("name") or self.path.split("/")[-2]
        if (server.stall_on and server.stall_on in self.path) or (
            name in server.stuck and server.stuck_on in self.path
        ):
            server.released.wait(300)
        elif name in server.deleted and "upsertBucket" in request.get("query", ""):
            message = f"run {name} was previously created and deleted; try a new run name (<nil>)"
            self.reply({"errors": [{"message": message}]}, server.deleted_status)
        elif server.failing and server.stuck_on in self.path:
            self.reply({"errors": [{"message": "out of order"}]}, server.failing)
        elif server.refuse:
            self.reply({"errors": [{"message": "user is not logged in"}]}, 401)
        elif self.path.endswith("file_stream"):
            chunk = request.get("files", {}).get(
                "wandb-history.jsonl", {"offset": 0, "content": []}
            )
            for index, line in enumerate(chunk["content"], start=chunk["offset"]):
                server.history[self.path.split("/")[-2]][index] = json.loads(line)
            for line in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
                server.summaries[name] = json.loads(line)
            self.reply({"exitcode": None, "limits": {}})
        else:
            self.reply({"data": self.answer(request["query"], request.get("variables") or {})})

    def answer(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.server.runs[name]
            run.update({key: value for key, value in variables.items() if value})
            key = run.get("project"), name
            if variables.get("groupName") and not variables.get("id"):
                self.server.started.append(key)
            self.server.groups[key] = variables.get("groupName") or self.server.groups.get(key)
            project = {"id": "p", "name": run.get("project"), "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "query Run(" in query:
            key = variables["project"], variables["name"]
            run = {"name": key[1], "state": "finished", "group": self.server.groups.get(key)}
            return {"project": {"run": run if key in self.server.groups else None}}
        if "createRunFiles" in query:
            files = [
                {"name": f, "uploadUrl": f"{self.server.url}/put/{f}"} for f in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:
            # As for contents that the server already has. A table also arrives as a run's file.
            sequence = {"latestArtifact": None}
            return {
                "createArtifact": {
                    "artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": sequence}
                }
            }
        viewer = {
            "id": "u",
            "entity": "team",
            "username": "user",
            "flags": "{}",
            "teams": {"edges": []},
        }
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}

    def body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data
        self.server.bodies.append(data)
        return data

    def reply(self, contents, status=200):
        data = json.dumps(contents).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
