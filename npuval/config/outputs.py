"""`[slack]`, `[storage]` and `[prometheus]`"""

from npuval.config.section import Section


class SlackSettings(Section):
    channel: str | None = None


class StorageSettings(Section):
    url: str | None = None
    """A folder or an fsspec URL. Default: `artifacts` in the state folder."""


class PrometheusSettings(Section):
    pass
