"""A route's `fetch` section."""

from gateway.settings.fields import Section


class Fetch(Section):
    pass
