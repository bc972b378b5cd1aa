"""An S3 server on loopback that can be made to misbehave."""

import logging
import threading
import time
import urllib.request
import uuid
from contextlib import contextmanager
from datetime import timedelta

import pytest

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


class Server:
    """moto behind a WSGI layer. `fault(method, path)` may return "before" or "after" for a 503, or "deny"."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self.reset()

    def reset(self):
        self.fault, self.delay, self.conditional = lambda method, path: None, 0, True
        #: If set, the body of the 403 that listings and missing keys get, as with credentials that may only get.
        self.refusal, self.lists_folders = None, False
        self.requests, self.active, self.most_active = [], 0, 0

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        request = Request(environ)
        with self._lock:
            self.requests.append((request.method, request.path))
            fault = self.fault(request.method, request.path)
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        time.sleep(self.delay)
        if not self.conditional:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        with self._lock:  # moto's conditional put is not atomic by itself
            self.active -= 1
            if fault in (None, "after"):
                response = Response.from_app(self._app, environ, buffered=True)
            else:
                request.get_data()
        if self.refusal and not fault:
            is_listing = "list-type" in request.args
            if response.status_code == 404 or (is_listing and not self.lists_folders):
                response = Response(f"<Error>{self.refusal}</Error>", 403)
        if fault == "deny":  # S3 repeats the key like this
            response = Response(f"<Error><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>", 403)
        elif fault:
            response = Response("<Error><Code>SlowDown</Code></Error>", 503)
        return response(environ, start_response)

    def new_bucket(self):
        self.reset()
        name = f"b{uuid.uuid4().hex}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self.endpoint}/{name}", method="PUT")).close()
        self.url = f"s3://{name}"

    @property
    def options(self):
        """Always with the endpoint, a region and keys, so that no client looks for them elsewhere."""
        pause = timedelta(milliseconds=2)
        backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
        return {
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "retry_config": {"backoff": backoff, "max_retries": 5, "retry_timeout": timedelta(seconds=30)},
        }

    def storage(self):
        from tensor_engine.storage import open_storage

        return open_storage(self.url, self.options)


@contextmanager
def serving():
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    server.endpoint = f"http://127.0.0.1:{listener.server_port}"
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        listener.shutdown()


@pytest.fixture(scope="session")
def s3_server():
    with serving() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """The server, with the `url` of a new bucket."""
    s3_server.new_bucket()
    yield s3_server
    s3_server.reset()
