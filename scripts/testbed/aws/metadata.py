"""A mock of the EC2 instance metadata service on loopback, which requires an IMDSv2 token.

It serves the files of a directory. Each emulated instance runs a copy of this file as a script.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 1338


def create_metadata_server(directory: Path, port: int = PORT) -> ThreadingHTTPServer:
    class MetadataHandler(BaseHTTPRequestHandler):
        def do_PUT(self) -> None:
            has_ttl = "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
            self._send_body(200 if has_ttl else 400, b"token")

        def do_GET(self) -> None:
            file = directory / self.path.removeprefix("/latest/meta-data/")
            file = file / "index" if file.is_dir() else file
            if self.headers["X-aws-ec2-metadata-token"] != "token":
                self._send_body(401, b"")
            elif file.exists():
                self._send_body(200, file.read_bytes())
            else:
                self._send_body(404, b"")

        def log_message(self, *_: object) -> None: ...

        def _send_body(self, status: int, body: bytes) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), MetadataHandler)


if __name__ == "__main__":
    create_metadata_server(Path(sys.argv[1])).serve_forever()
