"""`[verdicts]`"""

from npuval.config.section import Section


class VerdictSettings(Section):
    pass
