"""`[run]`, `[schedule]` and `[prefect]`"""

from pydantic import PositiveFloat, PositiveInt

from npuval.config.section import Section


class RunSettings(Section):
    concurrency: PositiveInt = 32
    """How many nodes are validated at once."""
    deadline_minutes: PositiveFloat = 240


class ScheduleSettings(Section):
    cron: str = "0 2 * * *"
    timezone: str = "UTC"


class PrefectSettings(Section):
    pass
