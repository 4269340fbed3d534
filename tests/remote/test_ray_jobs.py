"""`RayJobClient` against a stub of the dashboard's HTTP API."""

import json
import threading

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from orchestrator.errors import ClusterError


@pytest.fixture
def client():
    ray = pytest.importorskip("ray")
    from orchestrator.remote.ray_jobs import RayJobClient

    responses = {
        "/api/version": ({"ray_version": ray.__version__}, 200),
        "/api/jobs/": ([], 200),
        "/api/jobs/unknown": ("Job unknown does not exist", 404),
        "/api/jobs/broken": ("The GCS returned status code 404", 500),
    }

    @Request.application
    def handle_request(request):
        body, status = responses[request.path]
        return Response(json.dumps(body), status)

    server = make_server("127.0.0.1", 0, handle_request)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield RayJobClient(f"http://127.0.0.1:{server.port}", "token")
    server.shutdown()
    server.server_close()


def test_get_job_details_returns_none_only_for_http_404(client):
    assert client.get_job_details("unknown") is None
    with pytest.raises(ClusterError, match=r"Cannot use the Ray cluster.*status code 500"):
        client.get_job_details("broken")
