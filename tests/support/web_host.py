"""A web host on loopback that notes what it is asked for."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """A string is a place to redirect to, and a function writes its own body."""
        self.server.asked.append(self.path)
        answer = self.server.answers.get(self.path)
        self.send_response(404 if answer is None else 302 if isinstance(answer, str) else 200)
        if isinstance(answer, str):
            self.send_header("Location", answer)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            answer(self.wfile) if callable(answer) else self.wfile.write(answer if isinstance(answer, bytes) else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_host(answers, address="127.0.0.1"):
    with ThreadingHTTPServer((address, 0), Handler) as host:
        host.answers, host.asked, host.url = answers, [], f"http://{address}:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield host
        finally:
            host.shutdown()
