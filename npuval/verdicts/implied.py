"""Checks that show in a report when they fail, and leave no pass of their own once mended."""

from collections.abc import Mapping

from npuval.models import NodeReport, Outcome, Result, Status
from npuval.verdicts.memory import Trail

IMPORT, EXIT = ".import", ".exit"

_DISCOVERY = ("stack.loads", "stack.card_opens", "stack.features")
"""These run whatever was selected, and then show only if they fail."""
_AS_EXPECTED = "stack.as_expected"


def passed_unseen(trail: Trail, node: NodeReport, by_check: Mapping[str, list[Result]]) -> bool:
    """Whether tonight's other results prove that it would have passed."""
    check, cards = trail.check, set(trail.devices)
    own = [r for r in by_check.get(check, []) if not r.devices or set(r.devices) == cards]
    if check == _AS_EXPECTED:
        # A card that vanishes mid-run fails it, even where the config expects nothing.
        return {r.outcome for r in own} == {Outcome.SKIPPED} and _bore_load(node, cards)
    if own:
        return False
    if check in _DISCOVERY:
        return _bore_load(node, cards)
    parent = check.removesuffix(EXIT)
    if parent.startswith("suite.") and parent.endswith(IMPORT):
        # Only a file that imports has cases, whatever becomes of them.
        file = parent.removesuffix(IMPORT)
        return any(r.check.startswith(f"{file}.") and r.check != parent for r in node.results)
    # A bad exit is only ever reported of a check that passed.
    ran = by_check.get(parent, []) if parent != check else []
    return any(r.outcome is Outcome.PASSED and cards <= set(r.devices) for r in ran)


def _bore_load(node: NodeReport, cards: set[int]) -> bool:
    """Passive checks pass on a broken stack too, and they are all that a busy node gets."""
    return node.status is not Status.BUSY and any(
        result.outcome is Outcome.PASSED
        and cards <= set(result.devices)
        and not result.check.startswith("health.")
        and result.check not in ("stack.loads", _AS_EXPECTED)
        for result in node.results
    )
