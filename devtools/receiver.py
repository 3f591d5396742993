"""A server on loopback that records requests, and a webhook receiver made of it."""

import base64
import hmac
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = bytes(range(32))
SECRET = "whsec_" + base64.b64encode(KEY).decode()


def is_signed(headers, body, arrived):
    """By the specification, without the library that the product signs with."""
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    signature = "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    return headers["webhook-signature"] == signature and abs(int(headers["webhook-timestamp"]) - arrived) < 60


class Recorder:
    def __init__(self):
        self.requests = []
        self.answers = []  # (status, headers) and perhaps a JSON body, for the next requests; then `respond` decides
        self.answering = threading.Event()
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers["content-length"] or 0))
                receiver.requests.append((time.time(), self.headers, body))
                receiver.answering.wait()
                scripted = receiver.answers.pop(0) if receiver.answers else None
                status, headers, *document = scripted or receiver.respond(self.command, self.path, self.headers, body)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                if document:
                    self.wfile.write(json.dumps(document[0]).encode())

            do_GET = do_PATCH = do_POST = do_PUT = handle_any

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/hook"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def respond(self, method, path, headers, body):
        return self.answer(path, headers, body) if method == "POST" else (405, {})

    def answer(self, path, headers, body):
        return 204, {}

    def bodies(self):
        return [json.loads(body) for _, _, body in list(self.requests)]

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class Receiver(Recorder):
    def in_plan(self):
        return f"receivers:\n  flags: {{kind: webhook, url: '{self.url}', secret_env: HOOK_SECRET}}\n"

    def decisions(self, action=None):
        """Every request's decision, once its signature has been verified."""
        found = []
        for arrived, headers, body in list(self.requests):
            assert is_signed(headers, body, arrived)
            message = json.loads(body)
            assert message["type"] == f"experiment.{message['data']['action']}"
            assert message["data"]["id"] == headers["webhook-id"]
            found.append(message["data"])
        return [each for each in found if action in (None, each["action"])]
