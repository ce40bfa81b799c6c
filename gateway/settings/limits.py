"""The `[dicom.limits]` section."""

from pydantic import PositiveInt

from gateway.settings.fields import Section


class Limits(Section):
    associations: PositiveInt = 32
