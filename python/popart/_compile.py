"""From a program and its options to something that runs, for `popart` and `popxl` alike."""

import os
from typing import Literal, NamedTuple

from . import _native
from ._estimate import IpuSettings, ipu_settings_of
from ._logging import getLogger
from ._options import SessionOptions, asks_for_half, cache_key, flag
from ._profiling import TIMERS, new_folder, profiling_of


class Settings(NamedTuple):
    """The options that act on compiling and running, as the bindings read them."""

    inline_calls: bool
    group_host_transfers: bool
    stochastic_rounding: bool
    half_matmuls: bool
    half_convolutions: bool
    nan_on_overflow: bool
    traps: bool
    stable_norms: bool
    timed: bool
    cache_dir: str | None
    key: list[tuple[str, str]]
    # Where profiles are written, and the program's own folder there: see `named`.
    report_dir: str | None = None
    profile_dir: str | None = None
    pipelining: bool = False
    # With pipelining, the number of stages to cut the model into, in place of those it names.
    automatic_stages: int | None = None
    recomputation: Literal["Marked", "Stages", "Norms", "Automatic", "All"] = "Marked"
    scheduling: Literal["ChooseBest", "Clustering", "PostOrder", "LookAhead", "ShortestPath"] = (
        "ChooseBest"
    )
    bucket_bytes: int | None = None
    # The least number of elements from which an activation waits off chip.
    offloaded_activations: int | None = None
    offload_dir: str | None = None
    prefetch_depth: int = 0
    # Whether the program's replicas are shared among the processes of a job.
    distributed: bool = False
    ipu: IpuSettings = IpuSettings()


def named(settings: Settings, name: str) -> Settings:
    """The settings of one program, whose profile goes by `name` if profiles are written."""
    if settings.report_dir is None:
        return settings
    return settings._replace(profile_dir=new_folder(settings.report_dir, name))


def _merges_collectives(options: SessionOptions) -> bool:
    kinds, merging = (
        ("AllReduce", "ReduceScatter", "AllGather"),
        options.replicatedCollectivesSettings,
    )
    return any(getattr(merging, f"merge{kind}Collectives") for kind in kinds)


def _prefetch_depth(options: SessionOptions) -> int:
    """All streams have the greatest depth that any was given. One buffer leaves none to spare."""
    specific = [*options.bufferingDepthMap.values(), *options.prefetchBufferingDepthMap.values()]
    depth = int(
        max(options.defaultBufferingDepth, options.defaultPrefetchBufferingDepth, *specific)
    )
    return depth if options.enablePrefetchDatastreams and depth > 1 else 0


def settings_of(options: SessionOptions, *cache_variables: str) -> Settings:
    """Of the environment variables that name a cache, the first that is set overrides `options`."""
    folders = [os.environ.get(name) for name in (*cache_variables, "POPART_CACHE_DIR")]
    folders.append((options.cachePath or ".") if options.enableEngineCaching else None)
    for timer in TIMERS:
        flag(options, f"engineOptions:{timer}")  # Refuses a wrong value.
    profiling = profiling_of(options.engineOptions)
    checks = options.enableFloatingPointChecks
    rounding = flag(options, "engineOptions:prng.enableStochasticRounding")
    return Settings(
        inline_calls=flag(options, "engineOptions:opt.enableInlining"),
        group_host_transfers=options.groupHostSync,
        stochastic_rounding=rounding or options.enableStochasticRounding,
        half_matmuls=asks_for_half(options, "partialsTypeMatMuls", "matmulOptions:partialsType"),
        half_convolutions=asks_for_half(options, "convolutionOptions:partialsType"),
        nan_on_overflow=checks or flag(options, "engineOptions:debug.nanOverflowMode"),
        traps=checks or flag(options, "engineOptions:debug.floatPointOpException"),
        stable_norms=options.enableStableNorm,
        timed=profiling.is_timed,
        report_dir=profiling.directory,
        cache_dir=next(filter(None, folders), None),
        key=cache_key(options),
        bucket_bytes=None if _merges_collectives(options) else 0,
        prefetch_depth=_prefetch_depth(options),
        offload_dir=os.environ.get("TREMULA_OFFLOAD_DIR") or None,
        ipu=ipu_settings_of(options),
    )


def load(program: _native.Program | _native.Step, settings: Settings, name: str) -> _native.Loaded:
    """Compiles `program` or takes it from the cache, and logs which."""

    def announce(is_cached: bool) -> None:
        hit = f"Loading serialized PopART executable from {settings.cache_dir}"
        getLogger("session").info(hit if is_cached else "Starting compilation")

    return _native.Loaded(program, named(settings, name), announce)


def cycle_count(loaded: _native.Loaded, nanoseconds: int) -> int:
    """The estimated cycles of a run on IPUs, or else the `nanoseconds` that it took on the host."""
    cycles, why_not = loaded.ipu_cycles()
    if why_not is not None:
        getLogger("session").warn(f"the cycle count is the host's nanoseconds: {why_not}")
    return max(cycles if why_not is None else nanoseconds, 1)
