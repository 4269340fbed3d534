"""An in-process moto server, with middleware for prices, quotas, images, IAM and faults."""

import io
import itertools
import json
import logging
import threading
from collections.abc import Callable
from typing import Self
from unittest.mock import patch

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.iam.models import iam_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.s3.models import s3_backends
from moto.ssm.models import ssm_backends
from werkzeug import Request, Response
from werkzeug.serving import make_server

from orchestrator.clusters.aws.iam import BOUNDARY_POLICY_NAME
from orchestrator.clusters.aws.node_types import CPU_IMAGE_PARAMETER, GPU_IMAGE_PARAMETER
from orchestrator.storage.s3 import create_boto_session
from testbed.aws.api_calls import AwsApiCall, parse_api_call
from testbed.aws.iam import ADMIN_PRINCIPAL, USER_PRINCIPAL, find_denial, render_template_policy

REGION = "us-east-1"
# Approximate us-east-1 prices in USD, by instance type or volume type.
_DEFAULT_PRICES = {
    "m6i.xlarge": 0.192,
    "g4dn.xlarge": 0.526,
    "g4dn.12xlarge": 3.912,
    "c6i.4xlarge": 0.68,
    "c6i.large": 0.085,
    "t3.large": 0.0832,
    "m3.medium": 0.067,
    "gp3": 0.08,
}
_DEFAULT_QUOTA_VCPUS = 256
_ACCESS_DENIED_CODES = {"ec2": "UnauthorizedOperation", "ssm": "AccessDeniedException"}

ApiFault = Callable[[AwsApiCall], str | None]  # returns the error code to respond with, if any


class AwsEmulator:
    """A context manager that serves an emulated AWS account on a free port of `host`."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto_app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server(host, 0, self._handle_request, threaded=True)
        self.moto_lock = threading.Lock()  # moto's EC2 backend is not thread-safe
        self.host, self.uri = host, f"http://{host}:{self._server.port}"
        self.environ = {
            "AWS_ENDPOINT_URL": self.uri,
            "AWS_ACCESS_KEY_ID": USER_PRINCIPAL,
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        # moto's random public IP addresses are routable. Use the documentation range instead.
        addresses = (f"203.0.113.{1 + index % 250}" for index in itertools.count())
        target = "moto.ec2.models.elastic_network_interfaces.random_public_ip"
        self._public_ip_patch = patch(target, lambda: next(addresses))

    def __enter__(self) -> Self:
        self._public_ip_patch.start()
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.reset_account()
        images = self.create_client("ec2").describe_images(Owners=["amazon"])["Images"]
        linux_image_ids = [
            image["ImageId"]
            for image in images
            if image["Architecture"] == "x86_64" and "Platform" not in image
        ]
        self.images = {
            CPU_IMAGE_PARAMETER: linux_image_ids[0],
            GPU_IMAGE_PARAMETER: linux_image_ids[1],
        }
        self.reset_middleware()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._public_ip_patch.stop()

    def reset_account(self) -> None:
        """Restore an empty account that has the policies of deploy/aws."""
        for backends in (iam_backends, s3_backends, ssm_backends):
            for backend in backends[DEFAULT_ACCOUNT_ID].values():
                backend.reset()
        # EC2 is emptied in place, because a new backend takes a second to load.
        ec2 = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        for instance in ec2.all_instances():
            if instance.state != "terminated":
                instance.terminate()
        ec2.reservations.clear()
        ec2.key_pairs.clear()
        for group in ec2.describe_security_groups():
            if group.name != "default":
                del ec2.groups[group.vpc_id][group.id]
        boundary = json.dumps(render_template_policy("Boundary"))
        iam_backends[DEFAULT_ACCOUNT_ID]["aws"].create_policy(
            "", "/", boundary, BOUNDARY_POLICY_NAME, []
        )
        self.reset_middleware()

    def reset_middleware(self) -> None:
        """Clear the recorded calls and the faults, and restore the default prices and quotas."""
        self.calls: list[AwsApiCall] = []
        self.denials: list[str] = []
        self.faults: list[ApiFault] = []
        self.prices = dict(_DEFAULT_PRICES)
        self.quotas: dict[str, float | None] = {}  # vCPUs by quota code; None for an unknown code

    def create_client(self, service: str) -> object:
        """Create a boto3 client with administrator permissions."""
        keys = {"aws_access_key_id": ADMIN_PRINCIPAL, "aws_secret_access_key": "testing"}
        return create_boto_session().client(service, REGION, endpoint_url=self.uri, **keys)

    def _handle_request(self, wsgi_environ: dict, start_response: Callable) -> object:
        body = Request(wsgi_environ).get_data()

        def copy_environ() -> dict:
            return wsgi_environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}

        request = Request(copy_environ())
        if request.path == "/checkip":
            return Response(f"{request.remote_addr}\n")(wsgi_environ, start_response)
        call = parse_api_call(request)
        if call and (response := self._intercept_call(call)):
            return response(wsgi_environ, start_response)
        if call and call.service == "s3":
            return self._moto_app(copy_environ(), start_response)
        with self.moto_lock:
            return self._moto_app(copy_environ(), start_response)

    def _intercept_call(self, call: AwsApiCall) -> Response | None:
        """Record `call` and return the middleware's response, or None to pass it on to moto."""
        self.calls.append(call)
        if denial := find_denial(call):
            self.denials.append(denial)
            code = _ACCESS_DENIED_CODES.get(call.service, "AccessDenied")
            return _build_error_response(call, code, denial, 403)
        for fault in self.faults:
            if code := fault(call):
                return _build_error_response(call, code, "A fault was injected", 400)
        if call.service == "pricing":
            return self._get_products(call.parameters)
        if call.service == "servicequotas":
            vcpu_limit = self.quotas.get(call.parameters["QuotaCode"], _DEFAULT_QUOTA_VCPUS)
            if vcpu_limit is None:
                return _build_error_response(call, "NoSuchResourceException", "No such quota", 400)
            return _build_json_response({"Quota": {"Value": vcpu_limit}})
        if call.operation == "GetParameter" and call.parameters["Name"] in self.images:
            image_id = self.images[call.parameters["Name"]]
            return _build_json_response({"Parameter": {"Value": image_id}})
        return None

    def _get_products(self, query: dict) -> Response:
        if "NextToken" not in query:  # AWS may return an empty first page
            return _build_json_response({"PriceList": [], "NextToken": "more"})
        attributes = {term["Field"]: term["Value"] for term in query["Filters"]}
        name = attributes.get("instanceType") or attributes["volumeApiName"]
        if name not in self.prices:
            return _build_json_response({"PriceList": []})
        unit = "Hrs" if "instanceType" in attributes else "GB-Mo"
        rate = {"unit": unit, "pricePerUnit": {"USD": f"{self.prices[name]:.10f}"}}
        product = {"terms": {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.1": rate}}}}}
        return _build_json_response({"PriceList": [json.dumps(product)]})


def _build_json_response(content: dict, status: int = 200) -> Response:
    return Response(json.dumps(content), status, content_type="application/x-amz-json-1.1")


def _build_error_response(call: AwsApiCall, code: str, message: str, status: int) -> Response:
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    xml_bodies = {"ec2": f"<Response><Errors>{error}</Errors></Response>", "s3": error}
    xml_bodies |= dict.fromkeys(("iam", "sts"), f"<ErrorResponse>{error}</ErrorResponse>")
    if call.service in xml_bodies:
        return Response(xml_bodies[call.service], status)
    return _build_json_response({"__type": code, "message": message}, status)
