"""A route's `series` rules."""

from gateway.settings.fields import Section


class SeriesRule(Section):
    pass
