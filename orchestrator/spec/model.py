"""The `model` settings: a class to call, and its arguments."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from orchestrator.spec.base import (
    FractionBelowOne,
    FrozenModel,
    NonEmptyStr,
    PositiveInt,
    StrictBool,
)
from orchestrator.spec.target import TARGET_KEY, TargetSpec

Activation = Literal["relu", "gelu", "silu", "tanh", "sigmoid"]
WeightInit = Literal["default", "xavier", "kaiming"]
MLP_TARGET = "orchestrator.models.mlp.MLP"
CNN_TARGET = "orchestrator.models.cnn.CNN"
RESIDUAL_TARGET = "orchestrator.models.residual.Residual"
WHITENED_TARGET = "orchestrator.models.whitened.WhitenedCNN"
NAMED_TARGET = "orchestrator.models.named.Named"
BUILT_IN_TARGETS = (MLP_TARGET, CNN_TARGET, RESIDUAL_TARGET, WHITENED_TARGET, NAMED_TARGET)
_USER_MODEL_TAG = "orchestrator.user_model"  # error messages omit union tags with this prefix


def _wrap_number_in_list(value: object) -> object:
    return [value] if isinstance(value, int | float) else value


LayerWidths = Annotated[
    tuple[PositiveInt, ...], Field(max_length=1000), BeforeValidator(_wrap_number_in_list)
]


class _BuiltInSpec(FrozenModel):
    target: str = Field(alias=TARGET_KEY)
    output: Literal["softmax", "sigmoid"]


class MlpSpec(_BuiltInSpec):
    hidden: LayerWidths
    dropout: FractionBelowOne
    activation: Activation
    init: WeightInit


class CnnSpec(MlpSpec):
    channels: Annotated[LayerWidths, Field(min_length=1)]
    kernel: PositiveInt
    padding: Literal["same", "valid"]
    pool_every: PositiveInt
    batch_norm: StrictBool


class StagedCnnSpec(_BuiltInSpec):
    """The settings of the residual and the whitened network."""

    channels: Annotated[LayerWidths, Field(min_length=2)]
    activation: Activation


class NamedSpec(_BuiltInSpec):
    name: Annotated[NonEmptyStr, Field(pattern=r"^[\w.-]+$")]
    pretrained: StrictBool
    freeze: StrictBool
    dropout: FractionBelowOne | None

    @model_validator(mode="after")
    def _validate_freeze(self) -> Self:
        if self.freeze and not self.pretrained:
            raise ValueError("model.freeze=true needs model.pretrained=true")
        return self


def _get_model_tag(model: Any) -> str:
    target = model.get(TARGET_KEY) if isinstance(model, dict) else getattr(model, "target", None)
    return str(target) if target in BUILT_IN_TARGETS else _USER_MODEL_TAG


ModelSpec = Annotated[
    Annotated[MlpSpec, Tag(MLP_TARGET)]
    | Annotated[CnnSpec, Tag(CNN_TARGET)]
    | Annotated[StagedCnnSpec, Tag(RESIDUAL_TARGET)]
    | Annotated[StagedCnnSpec, Tag(WHITENED_TARGET)]
    | Annotated[NamedSpec, Tag(NAMED_TARGET)]
    | Annotated[TargetSpec, Tag(_USER_MODEL_TAG)],
    Discriminator(_get_model_tag),
]
