"""CheckpointStore finds the newest valid checkpoint, on a local disk and in S3."""

import pytest

from orchestrator.errors import InputError, StorageError
from orchestrator.storage.checkpoints import FORMAT_VERSION, CheckpointStore
from orchestrator.storage.object_store import open_object_store


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "my [runs]")
    request.getfixturevalue("s3").create_bucket(Bucket="lab")
    return "s3://lab/my [runs]"


def test_save_keeps_newest_checkpoints_per_pack(location):
    for number in range(12):
        CheckpointStore(location).save(1, b"%d" % number, keep=3)
    store = CheckpointStore(location)
    store.save(10, b"another pack's", keep=1)
    assert store.load_latest(1, pytest.fail) == b"11"
    assert len(open_object_store(store.location).list_keys("1")) == 3
    assert store.list_pack_ids() == {1, 10}
    store.prune(1, keep=0)
    assert (store.load_latest(1, pytest.fail), store.load_latest(10, pytest.fail)) == (
        None,
        b"another pack's",
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + b"?",
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "truncated", "changed", "zeroed"],
)
def test_corrupt_checkpoint_is_skipped_and_does_not_count_toward_keep(location, corrupt):
    store, warnings = CheckpointStore(location), []
    for content in (b"older", b"newer"):
        store.save(0, content, keep=2)
    objects = open_object_store(store.location)
    objects.write(last_key := objects.list_keys("0")[-1], corrupt(objects.read(last_key)))
    assert store.load_latest(0, warnings.append) == b"older"
    assert f"{last_key} is damaged" in warnings[0]
    store.save(0, b"newest", keep=2)
    assert objects.read(objects.list_keys("0")[0]).endswith(b"older")


def test_newer_format_is_rejected_and_kept(location):
    store = CheckpointStore(location)
    objects = open_object_store(store.location)
    objects.write(
        "0/00000001.ckpt", b"orchestrator-checkpoint %d %s\n" % (FORMAT_VERSION + 1, b"0" * 64)
    )
    with pytest.raises(InputError, match="newer orchestrator"):
        store.load_latest(0, pytest.fail)
    assert objects.list_keys("0")


def test_put_if_absent_keeps_first_content(location):
    objects = open_object_store(location)
    assert [objects.put_if_absent("a/b", content) for content in (b"first", b"second")] == [
        b"first"
    ] * 2


def test_missing_bucket_error_names_bucket(s3):
    with pytest.raises(StorageError, match=r"s3://none/.*does not exist"):
        CheckpointStore("s3://none/runs").save(0, b"", keep=1)
