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
        self.stall_on = None
        self.refuse = False
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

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
        if server.stall_on and server.stall_on in self.path:
            server.released.wait(300)
        elif server.refuse:
            self.reply({"errors": [{"message": "user is not logged in"}]}, 401)
        elif self.path.endswith("file_stream"):
            chunk = request.get("files", {}).get(
                "wandb-history.jsonl", {"offset": 0, "content": []}
            )
            for index, line in enumerate(chunk["content"], start=chunk["offset"]):
                server.history[self.path.split("/")[-2]][index] = json.loads(line)
            self.reply({"exitcode": None, "limits": {}})
        else:
            self.reply({"data": self.answer(request["query"], request.get("variables") or {})})

    def answer(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.server.runs[name]
            run.update({key: value for key, value in variables.items() if value})
            project = {"id": "p", "name": run.get("project"), "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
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
        return gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data

    def reply(self, contents, status=200):
        data = json.dumps(contents).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
