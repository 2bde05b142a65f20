"""Plays `vllm serve`, and `docker run` around it. It does what the file named by $SCRIPT says as it starts."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

script = Path(os.environ["SCRIPT"])
with script.with_name("calls").open("a") as calls:
    print(*sys.argv[1:], file=calls)
if sys.argv[1] == "rm":
    sys.exit()
plays = json.loads(script.read_text())
if plays.get("deaf"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["/bin/sleep", "120"], start_new_session=plays.get("worker_detaches", True))
with script.with_name("pids").open("a") as pids:
    print(os.getpid(), worker.pid, file=pids)
print(plays.get("log", ""), flush=True)
if "exit" in plays:
    sys.exit(plays["exit"])

TOKEN = {"choices": [{"text": "", "finish_reason": "length"}], "usage": {"completion_tokens": 1}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(120 if plays.get("hangs") else 0)
        status, reply = plays.get("replies", {"/v1/completions": [200, TOKEN]}).get(self.path, [404, {"detail": "no"}])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


TCPServer.allow_reuse_address = True
TCPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
