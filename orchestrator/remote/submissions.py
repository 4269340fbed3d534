"""Records of submitted jobs, stored in the home directory and in Ray's job metadata."""

import json
import re
import time
from dataclasses import asdict, dataclass
from typing import Self

from pydantic import ConfigDict, Field

from orchestrator.errors import InputError
from orchestrator.formatting import format_ambiguous_id
from orchestrator.spec.base import FrozenModel
from orchestrator.storage.local import (
    LocalObjectStore,
    ensure_home_subdirectory,
    get_home_directory,
)

FORMAT_VERSION = 1
RAY_METADATA_KEY = "orchestrator"  # holds a copy of the record, which other machines can list
UPLOADS_PREFIX = "uploads"  # holds uploaded data, under a submission's `location`


@dataclass(frozen=True)
class ClusterReference:
    """The name and region of a managed cluster, or the dashboard URL of any other Ray cluster."""

    cluster: str | None = None
    region: str | None = None
    address: str | None = None


class JobSubmission(FrozenModel):
    """The latest submission of a run or sweep. The record contains no secrets."""

    model_config = ConfigDict(validate_by_name=True)

    format_version: int = FORMAT_VERSION
    key: str  # the key of the run or sweep
    ray_id: str
    kind: str
    name: str
    submit_time: float = Field(alias="submitted")
    location: str  # the directory or S3 prefix that receives the results
    cluster: str | None
    region: str | None
    address: str | None

    @classmethod
    def create(
        cls, key: str, kind: str, name: str, location: str, reference: ClusterReference
    ) -> Self:
        now = time.time()
        return cls(
            key=key,
            ray_id=f"orchestrator-{key[:12]}-{int(1000 * now)}",  # Ray rejects a reused id
            kind=kind,
            name=name,
            submit_time=now,
            location=location,
            **asdict(reference),
        )

    @property
    def short_id(self) -> str:
        return self.key[:8]

    @property
    def cluster_reference(self) -> ClusterReference:
        return ClusterReference(self.cluster, self.region, self.address)

    @property
    def destination(self) -> str:
        """The cluster's name or address, for display."""
        return self.cluster or self.address or ""

    def save(self) -> None:
        store = LocalObjectStore(ensure_home_subdirectory("jobs"))
        store.write(f"{self.key}.json", self.model_dump_json().encode())


def parse_submission(text: str | bytes) -> JobSubmission:
    if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"A job record has format_version={version}, from a newer orchestrator. "
            "Upgrade orchestrator to read it."
        )
    return JobSubmission.model_validate_json(text)


def load_local_submissions() -> list[JobSubmission]:
    """Load the records of the jobs that were submitted from this machine."""
    files = get_home_directory().glob("jobs/[!.]*.json")
    return [parse_submission(file.read_bytes()) for file in files]


def select_submission(submissions: list[JobSubmission], id_prefix: str) -> JobSubmission:
    """Return the only one of `submissions` whose key starts with `id_prefix`."""
    is_hex = re.fullmatch(r"[0-9a-f]+", id_prefix.lower())
    matches = [job for job in submissions if is_hex and job.key.startswith(id_prefix.lower())]
    if not matches:
        raise InputError(f"No job id starts with {id_prefix}. See `orchestrator jobs list`.")
    if len(matches) > 1:
        raise InputError(format_ambiguous_id(id_prefix, (job.key for job in matches)))
    return matches[0]
