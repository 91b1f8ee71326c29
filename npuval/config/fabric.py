"""`[fabric]`"""

from npuval.config.section import Section


class FabricSettings(Section):
    enabled: bool = True
