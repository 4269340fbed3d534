"""Every private Ray name that this package uses.

Each name is listed in `PRIVATE_NAMES` and looked up on use, so an upstream rename raises
`IncompatibleRayError` instead of silently changing behavior. Importing this module loads no Ray.
"""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.errors import OrchestratorError
from orchestrator.patching import patch_attribute

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient
    from ray.util.placement_group import PlacementGroup

_TRAIN = "ray.train.v2._internal"
_AWS_PROVIDER = "ray.autoscaler._private.aws.node_provider"
# Values have the "module:attribute" format of `pkgutil.resolve_name`.
PRIVATE_NAMES = {
    "cluster_mode": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "process_class": "ray._private.services:ConsolePopen",
    "print_worker_error": "ray._private.worker:print_to_stdstream",
    "get_draining_nodes": "ray._private.state:state.get_draining_nodes",
    "token_loader": "ray._raylet:AuthenticationTokenLoader.instance",
    "get_gcs_client": "ray.experimental.internal_kv:internal_kv_get_gcs_client",
    "cluster_status_reply": "ray.core.generated.autoscaler_pb2:GetClusterStatusReply",
    "create_default_callbacks": (
        "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer._create_default_callbacks"
    ),
    "on_worker_group_start": (
        f"{_TRAIN}.execution.callback:WorkerGroupCallback.on_worker_group_start"
    ),
    "create_placement_group": f"{_TRAIN}.execution.worker_group.worker_group:placement_group",
    "datasets_callback": f"{_TRAIN}.callbacks:DatasetsCallback",
    "cleaner_callback": (
        f"{_TRAIN}.callbacks.placement_group_callback:PlacementGroupCleanerCallback"
    ),
    "aws_node_provider": f"{_AWS_PROVIDER}:AWSNodeProvider",
    "make_ec2_resource": f"{_AWS_PROVIDER}:make_ec2_resource",
    "validate_config": "ray.autoscaler._private.util:validate_config",
    "send_job_request": "ray.job_submission:JobSubmissionClient._do_request",
    "raise_job_error": "ray.job_submission:JobSubmissionClient._raise_error",
}


class IncompatibleRayError(OrchestratorError):
    """The installed Ray lacks the private name that is this exception's argument."""

    def __str__(self) -> str:
        return (
            f"Ray {version('ray')} has no {self.args[0]}, which orchestrator requires. "
            "Reinstall orchestrator with its declared version of Ray."
        )


class AutoscalerStatus(NamedTuple):
    """The parts of Ray's cluster status that determine whether to wait for nodes."""

    is_enabled: bool
    has_pending_nodes: bool
    infeasible_requests: str  # Contains the ID of each infeasible placement group.


def resolve_private_name(key: str) -> Any:
    """Return the object that `PRIVATE_NAMES[key]` names, or raise IncompatibleRayError."""
    try:
        return pkgutil.resolve_name(PRIVATE_NAMES[key])
    except AttributeError as error:
        raise IncompatibleRayError(PRIVATE_NAMES[key]) from error
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("ray."):  # Ray itself or a dependency is missing.
            raise
        raise IncompatibleRayError(PRIVATE_NAMES[key]) from error


def _resolve_owner(key: str) -> Any:
    """Return the module or class that defines `PRIVATE_NAMES[key]`, after checking the name."""
    resolve_private_name(key)
    module, _, attribute_path = PRIVATE_NAMES[key].partition(":")
    return pkgutil.resolve_name(f"{module}:{attribute_path.rpartition('.')[0]}")


def _patch_module_attribute(key: str, value: object) -> AbstractContextManager[None]:
    return patch_attribute(_resolve_owner(key), PRIVATE_NAMES[key].partition(":")[2], value)


# Ray Core


def disable_cluster_mode() -> AbstractContextManager[None]:
    """Make `ray.init` bind only loopback and skip its probe for the machine's address.

    The equivalent environment variable is read on import, which may already have happened.
    """
    return _patch_module_attribute("cluster_mode", False)


def start_processes_in_new_session() -> AbstractContextManager[None]:
    """Make `ray.init` start its processes outside the caller's process group."""
    process_class = resolve_private_name("process_class")
    return _patch_module_attribute("process_class", partial(process_class, start_new_session=True))


def suppress_worker_error_output() -> AbstractContextManager[None]:
    """Stop Ray from printing a long report on standard output for each lost worker."""
    return _patch_module_attribute("print_worker_error", lambda *_, **__: None)


def reset_auth_token_cache() -> None:
    resolve_private_name("token_loader")().reset_cache()


def has_auth_token() -> bool:
    """Return True if Ray finds an authentication token in one of its default locations."""
    from ray.exceptions import AuthenticationError

    with suppress(AuthenticationError):
        return bool(resolve_private_name("token_loader")().has_token())
    return False


def get_draining_nodes() -> set[str]:
    """Return the IDs of the nodes that are being drained."""
    return set(resolve_private_name("get_draining_nodes")())


# Ray Train


def fit_in_placement_group(
    train_function: Callable[[], None], placement_group: "PlacementGroup", **trainer_options: Any
) -> None:
    """Run `train_function` on a Ray Train group that is scheduled in `placement_group`.

    `trainer_options` are arguments of `DataParallelTrainer`, which has no option for an existing
    placement group.
    """
    callback_class = _resolve_owner("on_worker_group_start")
    trainer_class = _resolve_owner("create_default_callbacks")
    # Each starts a process: one for Ray Data, and one to remove a placement group, which the
    # driver owns here.
    unused_callbacks = tuple(map(resolve_private_name, ("datasets_callback", "cleaner_callback")))

    class PlacementGroupCallback(callback_class):  # type: ignore[misc,valid-type]
        @contextmanager
        def on_worker_group_start(self) -> Iterator[None]:
            """Patch Ray Train's controller process while it starts the workers."""
            with _patch_module_attribute("create_placement_group", lambda **_: placement_group):
                yield

    class Trainer(trainer_class):  # type: ignore[misc,valid-type]
        def _create_default_callbacks(self) -> list[Any]:
            defaults = super()._create_default_callbacks()
            kept = [callback for callback in defaults if not isinstance(callback, unused_callbacks)]
            return [*kept, PlacementGroupCallback()]

    Trainer(train_function, **trainer_options).fit()


# Autoscaler


def get_autoscaler_status() -> AutoscalerStatus:
    """Query the GCS directly, because `ray status` omits the owner of each request."""
    serialized_reply = resolve_private_name("get_gcs_client")().get_cluster_status()
    reply = resolve_private_name("cluster_status_reply").FromString(serialized_reply)
    nodes, state = reply.cluster_resource_state.node_states, reply.autoscaling_state
    return AutoscalerStatus(
        # Ray's cluster launcher and KubeRay both label the nodes that they manage.
        is_enabled=any(node.instance_id or node.ray_node_type_name for node in nodes),
        has_pending_nodes=bool(state.pending_instances or state.pending_instance_requests),
        infeasible_requests=" ".join(
            request.details for request in state.infeasible_gang_resource_requests
        ),
    )


def import_aws_node_provider() -> type[Any]:
    """Return Ray's `AWSNodeProvider` class."""
    provider_class: type[Any] = resolve_private_name("aws_node_provider")
    return provider_class


def set_ec2_launch_retries(provider: Any, region: str, max_retries: int) -> None:
    """Make the AWS node `provider` retry each RunInstances request `max_retries` times."""
    if not hasattr(provider, "ec2_fail_fast"):
        raise IncompatibleRayError("AWSNodeProvider.ec2_fail_fast")
    make_ec2_resource = resolve_private_name("make_ec2_resource")
    provider.ec2_fail_fast = make_ec2_resource(region, max_retries=max_retries)


def validate_autoscaler_config(config: dict[str, Any]) -> None:
    """Check `config` against Ray's schema, without filling in Ray's defaults."""
    resolve_private_name("validate_config")(config)


# Jobs API


def create_job_submission_client(
    address: str, headers: dict[str, str] | None, send_request: Callable[..., Any]
) -> "JobSubmissionClient":
    """Create a quiet Jobs API client that makes each HTTP request through `send_request`.

    `send_request` receives Ray's request function with the request's arguments bound, and may pass
    it more keyword arguments of `requests.request`. An error status raises `requests.HTTPError`,
    because Ray's `RuntimeError` has the status code only in its text.
    """
    import requests
    from ray.job_submission import JobSubmissionClient

    resolve_private_name("send_job_request")
    resolve_private_name("raise_job_error")
    for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return send_request(partial(super()._do_request, *arguments, **options))

        def _raise_error(self, r: requests.Response) -> None:
            message = f"Request failed with status code {r.status_code}: {r.text}"
            raise requests.HTTPError(message, response=r)

    return Client(address, headers=headers)
