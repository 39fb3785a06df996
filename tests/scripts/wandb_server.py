"""Stands in for wandb's server on loopback: it knows which runs exist, and prints their histories."""

import collections
import gzip
import http.server
import json
import sys

histories = collections.defaultdict(list)
runs = set()


def answer(query, variables):
    name = variables.get("name")
    project = {"id": "project", "name": "demo", "entity": {"id": "entity", "name": "someone"}}
    if "upsertBucket" in query:
        runs.add(name)
        bucket = {"id": name, "name": name, "displayName": name, "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}
    if "historyTail" in query:
        counts = {"historyLineCount": len(histories[name]), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(histories[name][-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
        bucket = {"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}', **counts, **tails}
        return {"model": {**project, "bucket": bucket if name in runs else None}}
    if "createRunFiles" in query:
        return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}}
    viewer = {"id": "user", "entity": "someone", "username": "someone", "flags": "{}", "teams": {"edges": []}}
    return {"viewer": viewer, "serverInfo": {"features": []}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            run, reply = self.path.split("/")[-2], {}
            if part := (request.get("files") or {}).get("wandb-history.jsonl"):
                histories[run][part["offset"] :] = part["content"]
                print(json.dumps({"run": run, "history": list(map(json.loads, histories[run]))}), flush=True)
        else:
            reply = {"data": answer(request["query"], request.get("variables") or {})}
        data = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
