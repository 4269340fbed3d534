"""The main path of a sweep: `execute_sweep` prepares it and connects its components.

The modules that load torch are imported late, so that the exporter process starts and the data is
decoded while torch loads.
"""

from orchestrator.config.overrides import format_dimension
from orchestrator.config.resolution import SweepConfig, resolve_sweep_config
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import prepare_job, run_preflight, should_run_preflight
from orchestrator.driver.results import SweepResult
from orchestrator.driver.run_logger import build_mlflow_params, get_base_name
from orchestrator.driver.session import RunLifecycle, RunRequest, open_session
from orchestrator.launchers.factory import PlacementDecision, get_cluster_address, open_launcher
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.sweeps.trials import TrialJobFactory


def execute_sweep(request: RunRequest, listener: RunListener) -> SweepResult:
    """Start or resume the sweep of `request`. Raise Interrupted if a signal stops it."""
    config = resolve_sweep_config(request.config)
    spec, search = config.base_spec, config.search
    with open_session(request, spec, listener) as session:
        tracker, inputs, checkpoints = session.tracker, session.inputs, session.checkpoints
        job = prepare_job(spec, listener, inputs)
        ignored_prefixes: tuple[str, ...] = ()
        if should_run_preflight(job, search.space):
            keys = [*request.override_keys, *search.space]
            trains_locally = get_cluster_address(spec.compute, is_sweep=True) is None
            ignored_prefixes = run_preflight(job, keys, trains_locally, listener)
        # In this order, because verifying prepares more data, which would add example jobs on a
        # resume and could change the placement.
        example_jobs = TrialJobFactory(config, inputs).create_example_jobs()
        inputs.verify_fingerprints(config.sampled_variants)

        def choose_placement(allocation: ResourceAllocation, gpu_count: int) -> PlacementDecision:
            from orchestrator.sweeps import placement

            return placement.choose_placement(search, spec, example_jobs, allocation, gpu_count)

        with open_launcher(
            spec,
            listener,
            max_concurrency=_compute_max_concurrency(config),
            choose_placement=choose_placement,
        ) as launcher:
            from orchestrator.sweeps.replicates import ReplicateRunner
            from orchestrator.sweeps.stages import StageFactory
            from orchestrator.sweeps.state import load_sweep_records
            from orchestrator.sweeps.workload import SweepWorkload

            result = SweepResult(name=get_base_name(job), objective=spec.train.objective)
            params = _build_sweep_params(config, ignored_prefixes)
            with session.open_run(result, params) as (run, stop):
                lifecycle = RunLifecycle(launcher, checkpoints, listener)
                stage_factory = StageFactory(
                    tracker=tracker,
                    inputs=inputs,
                    checkpoints=checkpoints,
                    allocation=launcher.allocation,
                    stop=stop,
                    listener=listener,
                    records=load_sweep_records(tracker, request.use_new_code),
                    ignored_prefixes=ignored_prefixes,
                )
                search_stage = stage_factory.create_stage(0, config, run)
                replicates = ReplicateRunner(config, run, stage_factory, lifecycle, tracker)
                workload = SweepWorkload(
                    config,
                    run,
                    search_stage,
                    replicates,
                    tracker,
                    stop,
                    listener,
                    request.use_new_code,
                )
                lifecycle.execute(run, workload, job)
    return result


def _compute_max_concurrency(config: SweepConfig) -> int:
    """Return the maximum number of packs that can train at the same time."""
    settings, trial_count = config.base_spec.sweep, config.search.trial_count
    if not settings.parallel:
        return trial_count
    pack_size = settings.pack if isinstance(settings.pack, int) else 1
    return max(1, min(trial_count, settings.parallel // pack_size))


def _build_sweep_params(config: SweepConfig, ignored_prefixes: tuple[str, ...]) -> dict[str, str]:
    """Return the MLflow params of the sweep's own run: the fixed settings and the search space."""
    search = config.search
    fixed_params = {
        key: value
        for key, value in build_mlflow_params(config.base_spec, ignored_prefixes).items()
        if key.split(".")[0] not in search.space  # a swept config group changes all of its keys
    }
    space_params = {key: format_dimension(dimension) for key, dimension in search.space.items()}
    search_params = {
        "sweep.trials": str(search.trial_count),
        "sweep.sampler": search.sampler,
        "sweep.pruner": search.pruner,
    }
    return fixed_params | space_params | search_params
