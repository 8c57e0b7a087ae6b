"""An OpenAI-style endpoint on the loopback interface."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(answer=None, rules=None):
    """`answer(case, label)` returns a grade, the text of a reply, (status, headers, body), or None to hang up.

    `rules(request)` takes its place, and sees the whole request.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = SimpleNamespace(
                path=self.path, key=self.headers["Authorization"], headers=self.headers, body=body
            )
            requests.append(request)
            instructions, case = (message["content"] for message in body["messages"])
            label = instructions.split('"')[-2]
            if (reply := rules(request) if rules else answer(json.loads(case), label)) is None:
                return
            if not isinstance(reply, tuple):
                text = reply if isinstance(reply, str) else json.dumps({"reason": "So it is.", label: reply})
                reply = 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
            self.send_response(reply[0])
            for name, value in reply[1].items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply[2].encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", requests=requests)
        finally:
            server.shutdown()
