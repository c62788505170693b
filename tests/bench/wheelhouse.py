"""A folder of wheels as an index on loopback. Files go out by sendfile, so serving takes little of the machine."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from tests.support.index_server import JSON_TYPE


@contextmanager
def served(folder, packages):
    """The address of an index of these locked packages."""
    pages = {f"/simple/{package.name}/": _page(package) for package in packages}
    files = {f"/files/{package.file.name}": folder / package.file.name for package in packages}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(OSError):
                super().handle()

        def log_message(self, *_):
            pass

        def do_HEAD(self):
            path = unquote(self.path)
            self.send_response(200 if path in pages or path in files else 404)
            self.send_header("Content-Type", JSON_TYPE if path in pages else "application/octet-stream")
            self.send_header(
                "Content-Length", files[path].stat().st_size if path in files else len(pages.get(path, ""))
            )
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if (path := unquote(self.path)) in files:
                with files[path].open("rb") as file:
                    self.connection.sendfile(file)
            else:
                self.wfile.write(pages.get(path, b""))

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/simple/"
        server.shutdown()


def _page(package):
    file = package.file
    entry = {"filename": file.name, "url": f"/files/{quote(file.name)}", "size": file.size}
    entry |= {"hashes": {"sha256": file.sha256}, "upload-time": "2020-01-01T00:00:00Z"}
    return json.dumps({"meta": {"api-version": "1.1"}, "name": package.name, "files": [entry]}).encode()
