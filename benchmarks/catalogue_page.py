"""Prints docs/checks.md from the catalogue."""

from itertools import groupby

from npuval_probe.catalogue import built_in
from npuval_probe.check import Check

INTRO = """\
# The checks

`make docs` writes this page from the catalogue; `npuval checks` lists it.

A level includes those below it. `--only` and `--skip` take a tag or a glob of names; each group
is a tag, and so is `upstream`, for the 44 that cover a case of torch_npu's own tests. A check that
`--only` names in full runs at any level. `stack.loads`, `stack.as_expected`, `stack.card_opens` and
`stack.features` run in any case, and show in a narrower run only if they find something.

"CPU too" marks a check that also runs on a node with no NPU, and "passive" one that also runs on a
busy node.
"""


def needs(check: Check) -> str:
    words = [
        *check.needs,
        "/".join(check.families),
        "passive" * check.passive,
        "CPU too" * check.host,
    ]
    return ", ".join(word.replace("_", " ") for word in words if word)


def page() -> str:
    lines = [INTRO.rstrip()]
    ordered = sorted(built_in().values(), key=lambda check: check.tags[0])
    for group, checks in groupby(ordered, lambda check: check.tags[0]):
        lines += [f"\n## {group}\n", "| Check | What must hold | Level | On | Needs | Upstream |"]
        lines.append("|---|---|---|---|---|---|")
        for check in checks:
            upstream = ", ".join(f"`{case}`" for case in check.upstream)
            on = check.on.name.lower().replace("_", " ")
            cells = [f"`{check.name}`", check.summary, check.level, on, needs(check), upstream]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
