"""Records the step as a CUDA graph, and replays it once a replay has matched the eager step."""

import gc
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Protocol

import torch

from orchestrator.data.prefetch import pause_prefetching
from orchestrator.errors import describe_root_cause
from orchestrator.training.checkpointing.state import get_rng_state, set_rng_state
from orchestrator.training.torch_compat import end_allocation_to_pool

StepFunction = Callable[[], None]

_MAX_GRAPH_COUNT = 8
_STREAM_COUNT = 9  # one for capturing, and the others for a pack's concurrent members
# Where the eager step does not repeat exactly, a replay may differ from it by this many times
# the difference between two eager runs, plus this fraction of what the step changed.
_NOISE_TOLERANCE, _CHANGE_TOLERANCE = 4, 0.01


class GraphRecorder(Protocol):
    """Records the tensor operations of a function. The CPU tests substitute a tracer."""

    def run_eagerly(self, function: StepFunction) -> None: ...

    def record(self, function: StepFunction) -> StepFunction:
        """Return a function that repeats the tensor operations of `function`."""


class RestorableStep(Protocol):
    """A step whose state `ReplayRunner` can save and restore."""

    def get_state_tensors(self) -> list[torch.Tensor]: ...

    def discard_gradients(self) -> None:
        """Discard the gradients of a step that failed before its update."""


class CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = get_streams(device)[0]
        # No result outlives a replay, so the graphs can share their memory.
        self._pool = torch.cuda.graph_pool_handle()

    def run_eagerly(self, function: StepFunction) -> None:
        """Run `function` on the capture stream, so that libraries allocate their workspaces."""
        run_concurrently([function], [self._stream])

    def record(self, function: StepFunction) -> StepFunction:
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph in the middle of a capture would invalidate it
        try:
            # thread_local lets other threads use the GPU meanwhile.
            with (
                pause_prefetching(),
                torch.cuda.stream(torch.cuda.current_stream()),  # restored if the capture fails
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                function()
        except Exception:
            self._end_failed_capture()
            raise
        finally:
            if was_gc_enabled:
                gc.enable()
        return graph.replay

    def _end_failed_capture(self) -> None:
        """Reset the allocator and generator, which torch 2.11 leaves in capture mode on error."""
        end_allocation_to_pool(self._stream.device, self._pool)
        graph = torch.cuda.CUDAGraph()  # a capture that succeeds resets the generator
        with pause_prefetching(), torch.cuda.graph(graph, None, self._stream, "thread_local"):
            torch.zeros(1, device=self._stream.device)


class TensorSnapshot:
    """A copy of `tensors` and of the state of the global random generators."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._rng_state = tensors, get_rng_state()
        self.copies = [tensor.clone() for tensor in tensors]

    def restore(self) -> None:
        for tensor, saved in zip(self._tensors, self.copies, strict=True):
            tensor.copy_(saved)
        set_rng_state(self._rng_state)


class ReplayRunner:
    """Runs a function eagerly at its first call, records it at the second and checks at the third.

    The check uses a later batch than the recording, so a value that the recording wrongly holds as
    a constant causes a mismatch. After a mismatch or an error, every call is eager.
    """

    def __init__(
        self,
        recorder: GraphRecorder,
        step: RestorableStep,
        is_deterministic: bool,
        on_checked: Callable[[str | None], None],
    ) -> None:
        """Call `on_checked` with None when a replay matches, or with the reason for a fallback."""
        self._recorder: GraphRecorder | None = recorder
        self._step, self._on_checked = step, on_checked
        self._is_deterministic = is_deterministic
        self._warmed_up_keys: set[Hashable] = set()
        self._unchecked_replays: dict[Hashable, StepFunction] = {}
        self._replays: dict[Hashable, StepFunction] = {}

    def run(self, key: Hashable, function: StepFunction) -> None:
        """Run `function`, whose tensor operations must be those of earlier calls with `key`."""
        if replay := self._replays.get(key):
            replay()
        elif (recorder := self._recorder) is None:
            function()
        elif key in self._warmed_up_keys and self._count_graphs() < _MAX_GRAPH_COUNT:
            self._warmed_up_keys.remove(key)
            self._run_with_fallback(partial(self._record_graph, recorder, key, function), function)
        elif key in self._unchecked_replays:
            self._run_with_fallback(partial(self._check_replay, recorder, key, function), function)
        else:
            self._warmed_up_keys.add(key)
            recorder.run_eagerly(function)

    def _count_graphs(self) -> int:
        return len(self._replays) + len(self._unchecked_replays)

    def _run_with_fallback(
        self, attempt: Callable[[TensorSnapshot], str | None], function: StepFunction
    ) -> None:
        """Run `attempt`. If it fails, restore the state, stop replaying and run `function`."""
        initial_state = TensorSnapshot(self._step.get_state_tensors())
        try:
            reason = attempt(initial_state)
        except Exception as error:  # the user's network or the driver may raise anything
            reason = f"capture failed with {type(error).__name__}: {describe_root_cause(error)}"
        if reason is not None:
            self._recorder, self._replays, self._unchecked_replays = None, {}, {}
            self._step.discard_gradients()
            initial_state.restore()
            self._on_checked(reason)
            function()

    def _record_graph(
        self,
        recorder: GraphRecorder,
        key: Hashable,
        function: StepFunction,
        initial_state: TensorSnapshot,
    ) -> None:
        self._unchecked_replays[key] = recorder.record(function)
        initial_state.restore()  # recording may run the function
        recorder.run_eagerly(function)

    def _check_replay(
        self,
        recorder: GraphRecorder,
        key: Hashable,
        function: StepFunction,
        initial_state: TensorSnapshot,
    ) -> str | None:
        """Run one step, and return how the replay differs from the eager step, or None."""

        def run_from_start(run: StepFunction) -> TensorSnapshot:
            initial_state.restore()
            run()
            return TensorSnapshot(self._step.get_state_tensors())

        replay = self._unchecked_replays.pop(key)
        replayed = run_from_start(replay)
        eager = run_from_start(lambda: recorder.run_eagerly(function))
        if any(errors := _compute_distances(replayed, eager)):
            repeated = run_from_start(lambda: recorder.run_eagerly(function))
            noise = _compute_distances(repeated, eager)
            changes = _compute_distances(initial_state, eager)
            # A resumed run is eager where the first run replayed, so exactness needs equality.
            if (self._is_deterministic and not any(noise)) or any(
                error > _NOISE_TOLERANCE * tensor_noise + _CHANGE_TOLERANCE * change
                for error, tensor_noise, change in zip(errors, noise, changes, strict=True)
            ):
                return f"its replay differs from the eager step by up to {max(errors):.2g}"
        self._replays[key] = replay
        self._on_checked(None)
        return None


def run_concurrently(functions: list[StepFunction], streams: list[torch.cuda.Stream]) -> None:
    """Distribute `functions` over `streams`, ordered with the work of the current stream."""
    current_stream, streams = torch.cuda.current_stream(), streams[: len(functions)]
    for stream in streams:
        stream.wait_stream(current_stream)
    try:
        for index, function in enumerate(functions):
            with torch.cuda.stream(streams[index % len(streams)]):
                function()
    finally:  # a capture cannot end while a stream is not joined
        for stream in streams:
            current_stream.wait_stream(stream)


@cache
def get_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Return the same streams on each call, because torch reuses the 32 streams of its pool.

    The high-priority pool is separate from the one that nvJPEG and NCCL use.
    """
    return [torch.cuda.Stream(device, priority=-1) for _ in range(_STREAM_COUNT)]


def compute_distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the norm of `actual - expected`. The NaNs of a diverged member count as equal."""
    finite_tensors = [
        tensor.float().nan_to_num(1e9, 1e9, -1e9).clamp(-1e9, 1e9) for tensor in (actual, expected)
    ]
    norm: torch.Tensor = torch.linalg.vector_norm(finite_tensors[0] - finite_tensors[1])
    return norm


def _compute_distances(actual: TensorSnapshot, expected: TensorSnapshot) -> list[float]:
    return torch.stack(list(map(compute_distance, actual.copies, expected.copies))).tolist()
