"""The exceptions that users see, and the classification of other libraries' exceptions."""

# Only CUDA's out-of-memory error has a dedicated type, and gloo's errors have none. torch reports
# the rest as RuntimeError, so these can be recognized only by their messages.
_OUT_OF_MEMORY_MARKERS = ("out of memory", "can't allocate memory", "Invalid buffer size")
_PEER_CONNECTION_MARKERS = (
    "gloo/transport/",
    "ncclRemoteError",
    "ncclSystemError",
    "communicator was aborted",
)


class OrchestratorError(Exception):
    """The base class of expected failures. `str(error)` is a complete message for the user."""


class InputError(OrchestratorError):
    """An invalid setting or input, which the user can correct. The CLI exits with status 2."""


class ConfigError(InputError):
    """One or more invalid settings, reported together."""

    def __init__(self, *messages: str) -> None:
        self.messages = tuple(dict.fromkeys(messages))
        super().__init__(*self.messages)

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]
        return "\n  - ".join([f"{len(self.messages)} errors in the settings:", *self.messages])


class DataError(InputError):
    """Data that cannot be found, read or trained on."""


class BundleError(InputError):
    """A model bundle that cannot be found or loaded."""


class ExportError(OrchestratorError):
    """A model that cannot be converted, or an exported file that failed its parity check."""


class TrackingError(InputError):
    """A tracking store that cannot be opened, or that lacks the requested run or model."""


class StorageError(InputError):
    """A local path or S3 bucket that cannot be read or written."""


class ClusterError(InputError):
    """A Ray cluster that is unreachable or cannot run the job."""


class ClusterTerminatedError(ClusterError):
    """A cluster that has been terminated or never existed."""


class JobError(OrchestratorError):
    """A submitted job that was lost or exited without a result."""


class CloudError(InputError):
    """An AWS request that was rejected or could not be sent."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return True if `error` is a failed memory allocation on any device."""
    return isinstance(error, MemoryError) or _is_torch_error(error, _OUT_OF_MEMORY_MARKERS)


def is_peer_connection_error(error: BaseException) -> bool:
    """Return True if `error` means that another DDP rank became unreachable."""
    has_network_type = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return has_network_type or _is_torch_error(error, _PEER_CONNECTION_MARKERS)


def describe_root_cause(error: BaseException) -> str:
    """Return the first OS error message in the chain of `error`, or else its own first line."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _is_torch_error(error: BaseException, markers: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(marker in str(error) for marker in markers)
