"""What the IPU's methods have set on a Keras model."""

from dataclasses import dataclass, field
from typing import Any

from popart._estimate import PROPORTION

from .enums import GradientAccumulationReductionMethod, PipelineSchedule

# These steer the IPU's memory and code. Here there is one way to do each.
_STORED_ONLY = {
    "backward_propagation_stages_poplar_options",
    "batch_serialization_iterations",
    "continuous_weight_updates",
    "name",
    "offload_activations",
    "offload_gradient_accumulation_buffers",
    "offload_weights",
    "recomputation_mode",
    "replicated_weight_sharding",
    "weight_update_poplar_options",
}


@dataclass
class Accumulation:
    """The options of gradient accumulation or of pipelining, as plain data for a model's config."""

    steps: int | None = None
    method: str = "SUM"
    offloads_state: bool | None = None
    device_mapping: list[Any] | None = None
    averages_logs: bool = False
    overlaps: bool = True
    # These two are for the IPU estimate. A stage's proportion is empty if it has none of its own.
    shards_state: bool = False
    stage_proportions: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, steps: Any, method: Any, others: dict[str, Any]) -> "Accumulation":
        """Checks the arguments that the two methods share."""
        if steps is not None and (not hasattr(steps, "__index__") or steps < 1):
            raise ValueError(
                "Expected `gradient_accumulation_steps_per_replica` to be a positive integer, "
                f"but got {steps!r} instead"
            )
        others = {name: value for name, value in others.items() if name not in _STORED_ONLY}
        offloads = others.pop("offload_weight_update_variables", None)
        schedule = PipelineSchedule(others.pop("pipeline_schedule", None) or 0)
        shards = others.pop("replicated_optimizer_state_sharding", None)
        stages = others.pop("forward_propagation_stages_poplar_options", None)
        if others:
            raise TypeError(f"These options are not supported: {', '.join(others)}")
        return cls(
            steps=None if steps is None else int(steps),
            method=GradientAccumulationReductionMethod.parse(method).name,
            offloads_state=offloads,
            overlaps=schedule is not PipelineSchedule.Sequential,
            shards_state=bool(shards),
            stage_proportions=[_proportion_of(stage) for stage in stages or ()],
        )


def _proportion_of(stage: Any) -> str:
    """That of a `PipelineStageOptions` for matmuls, or else for convolutions."""
    kinds = (getattr(stage, name, None) or {} for name in ("matmul_options", "convolution_options"))
    return next((str(options[PROPORTION]) for options in kinds if PROPORTION in options), "")


@dataclass
class ModelOptions:
    """See the module."""

    accumulation: Accumulation = field(default_factory=Accumulation)
    pipelining: Accumulation = field(default_factory=Accumulation)
    # One for each call of a layer.
    stages: list[int] | None = None
    asynchronous_callbacks: bool = False

    def in_force(self, *, has_stages: bool) -> Accumulation:
        """Those of pipelining, unless the model has no stages and accumulation was set."""
        is_plain = not has_stages and self.accumulation.steps is not None
        return self.accumulation if is_plain else self.pipelining


def options_of(model: Any) -> ModelOptions:
    """The options of `model`, which are kept out of sight of Keras's tracking."""
    options: ModelOptions = vars(model).setdefault("_ipu_options", ModelOptions())
    return options
