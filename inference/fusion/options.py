"""A fused recipe's `network` section. The defaults are UroFusion-X's, where its paper has one."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from inference.values import Modality, Value

Rate = Annotated[float, Field(ge=0, lt=1)]
Mixing = Literal["gaussian", "published", "ungated", "concatenation", "attention"]
Consistency = Literal["features", "dice"]
_Several = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Swin(Value):
    feature_size: PositiveInt = 48
    depths: tuple[PositiveInt, ...] = (2, 2, 2, 2)
    heads: tuple[PositiveInt, ...] = (3, 6, 12, 24)
    window: PositiveInt = 7


class Vit(Value):
    patch: PositiveInt = 16
    width: PositiveInt = 768
    depth: PositiveInt = 12
    heads: PositiveInt = 12


class Weights(Value):
    deepsurv: NonNegativeFloat = 1
    deephit: NonNegativeFloat = 0.5
    heads: NonNegativeFloat = 0.5
    segmentation: NonNegativeFloat = 1
    alignment: NonNegativeFloat = 0.1
    consistency: NonNegativeFloat = 0.1


class Options(Value):
    """Where `fusion` or `consistency` lists several, the inner folds choose."""

    width: PositiveInt = 256
    swin: Swin = Swin()
    vit: Vit = Vit()
    freeze_tiles: bool = False
    pooling: Literal["attention", "clam", "transmil", "mean"] = "attention"
    bag_size: PositiveInt = 64
    graph: Literal["gcn", "sage"] = "gcn"
    genes: PositiveInt = 1000
    gene_width: PositiveInt = 32
    max_pathways: PositiveInt = 100
    table_layers: PositiveInt = 6
    co_attention: bool = True
    fusion: Annotated[tuple[Mixing, ...], _Several, Field(min_length=1)] = ("gaussian", "published")
    consistency: Annotated[tuple[Consistency, ...], _Several, Field(min_length=1)] = (
        "features",
        "dice",
    )
    survival: Literal["deepsurv", "deephit"] = "deepsurv"
    linear_path: bool = True
    only: tuple[Modality, ...] = ()

    weights: Weights = Weights()
    balance: Literal["fixed", "uncertainty", "gradnorm", "gradnorm_published"] = "uncertainty"
    smoothing: Rate = 0.1
    focal: Literal["standard", "published"] = "standard"
    dropout: Rate = 0.1
    modality_dropout: Rate = 0.5
    curriculum: NonNegativeFloat = 0.5

    pretraining_epochs: NonNegativeInt = 20
    epochs: PositiveInt = 100
    patience: PositiveInt = 15
    batch_size: Annotated[int, Field(ge=4)] = 16
    learning_rate: PositiveFloat = 1e-4
    final_learning_rate: NonNegativeFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    ema: Rate = 0.99
    folds: Annotated[int, Field(ge=2)] = 5
    members: PositiveInt = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.members > self.folds:
            raise ValueError("members cannot be more than folds")
        if not getattr(self.weights, self.survival):
            raise ValueError(f"weights.{self.survival} is 0, so that head would be untrained")
        return self
