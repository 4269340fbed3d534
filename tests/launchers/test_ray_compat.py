"""The private Ray names exist, and their absence is reported."""

import pytest

from orchestrator.launchers import ray_compat
from orchestrator.launchers.ray_compat import IncompatibleRayError

pytest.importorskip("ray")


@pytest.mark.parametrize("key", ray_compat.PRIVATE_NAMES)
def test_private_name_exists_in_installed_ray(key):
    ray_compat.resolve_private_name(key)


def test_patch_of_removed_attribute_raises(monkeypatch):
    monkeypatch.delattr("ray._private.worker.print_to_stdstream")
    with pytest.raises(IncompatibleRayError, match=r"Ray \S+ has no .*print_to_stdstream"):
        ray_compat.suppress_worker_error_output()


def test_lookup_in_removed_module_raises(monkeypatch):
    monkeypatch.setitem(ray_compat.PRIVATE_NAMES, "get_draining_nodes", "ray._private.gone:name")
    with pytest.raises(IncompatibleRayError, match=r"ray\._private\.gone"):
        ray_compat.get_draining_nodes()


@pytest.mark.parametrize(
    ("patch", "key"),
    [
        (ray_compat.disable_cluster_mode, "cluster_mode"),
        (ray_compat.start_processes_in_new_session, "process_class"),
        (ray_compat.suppress_worker_error_output, "print_worker_error"),
    ],
)
def test_patch_is_undone_on_exit(patch, key):
    original = ray_compat.resolve_private_name(key)
    with patch():
        assert key == "cluster_mode" or ray_compat.resolve_private_name(key) is not original
    assert ray_compat.resolve_private_name(key) is original
