import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.resolution import compose_run
from orchestrator.errors import ClusterError
from orchestrator.launchers.resources import ResourceAllocation, allocate_resources

COMPUTE = compose_run([]).compute


@pytest.mark.parametrize(
    ("nodes", "settings", "max_concurrency", "expected"),
    [
        ([{"CPU": 8}], {}, 100, ResourceAllocation(8, 1, 0)),
        ([{"CPU": 8}], {}, 3, ResourceAllocation(3, 2, 0)),
        ([{"CPU": 8}], {"threads": 4}, 100, ResourceAllocation(2, 4, 0)),
        ([{"CPU": 64, "memory": 3 * 2**30}], {}, 100, ResourceAllocation(4, 16, 0)),
        ([{"CPU": 3}, {"CPU": 3}], {}, 3, ResourceAllocation(3, 1, 0)),
        ([{"CPU": 2}, {"CPU": 16, "GPU": 4}], {}, 100, ResourceAllocation(4, 4, 1)),
        ([{"CPU": 16, "GPU": 2}], {"gpu_share": 0.4}, 100, ResourceAllocation(4, 4, 0.4)),
        ([{"CPU": 2, "GPU": 4}], {}, 100, ResourceAllocation(4, 0.5, 1)),
        ([{"CPU": 4, "GPU": 1}], {"device": "cpu"}, 100, ResourceAllocation(4, 1, 0)),
    ],
)
def test_allocation_maximizes_concurrency_then_cpus(nodes, settings, max_concurrency, expected):
    assert (
        allocate_resources(nodes, COMPUTE.model_copy(update=settings), max_concurrency) == expected
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"device": "cuda"}, "1 GPU, .* 0 GPUs"), ({"threads": 9}, "9 cores, .* 8 cores")],
)
def test_unschedulable_request_raises(settings, expected):
    with pytest.raises(ClusterError, match=expected):
        allocate_resources([{"CPU": 8}], COMPUTE.model_copy(update=settings), 1)


NODES = st.fixed_dictionaries({"CPU": st.integers(1, 96), "GPU": st.integers(0, 8)})


@given(st.lists(NODES, min_size=1, max_size=4), st.sampled_from([1, 0.5, 0.3]), st.integers(1, 99))
def test_concurrency_never_exceeds_node_capacity(nodes, gpu_share, max_concurrency):
    allocation = allocate_resources(
        nodes, COMPUTE.model_copy(update={"gpu_share": gpu_share}), max_concurrency
    )
    capacity = sum(
        min(
            round(node["CPU"] / allocation.cpus, 6) // 1,
            node["GPU"] * int(1 / allocation.gpus) if allocation.gpus else max_concurrency,
        )
        for node in nodes
    )
    assert 1 <= allocation.concurrency <= min(max_concurrency, capacity)
