"""The `[dicom.limits]` section."""

from datetime import timedelta
from typing import Annotated

from pydantic import ByteSize, Field, PositiveInt

from gateway.settings.fields import Duration, Section

Size = Annotated[ByteSize, Field(gt=0)]
Wait = Annotated[Duration, Field(gt=timedelta(0))]


class Limits(Section):
    associations: PositiveInt = Field(
        32, description="Associations at once, and as many STOW-RS requests"
    )
    pdu_size: Size = Field(ByteSize(1 << 20), ge=4096, lt=1 << 32, description="A P-DATA-TF PDU")
    instance_size: Size = Field(ByteSize(32 << 30), description="An instance, as it is sent")
    inflated_size: Size = Field(ByteSize(1 << 30), description="A deflated instance, once inflated")
    study_size: Size = Field(ByteSize(512 << 30), description="All of a study's instances")
    study_instances: PositiveInt = Field(200_000, description="Instances in a study")
    frames: PositiveInt = Field(2_000_000, description="Frames in an instance")
    attributes: PositiveInt = Field(
        2_000_000, description="Attributes and items in an instance, with 32 more for each frame"
    )
    nesting: PositiveInt = Field(64, le=128, description="Sequences inside each other")
    artim: Wait = Field(  # type: ignore[assignment]
        "30s", description="For a caller to ask for an association, and to close after one"
    )
    idle: Wait = Field("2m", description="Silence of a sender")  # type: ignore[assignment]
