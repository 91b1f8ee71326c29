"""Keeping a run, and showing it in the Prefect UI."""

import hashlib
import re

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from npuval.models import NodeReport
from npuval.reports import markdown
from npuval.run import Run
from tasks.base import display_only, step


@step("record")
def record(run: Run) -> None:
    report = run.record()
    with display_only("the summary"):
        create_markdown_artifact(markdown.run_summary(report), "npuval-report", "Summary")


def show_node(node: NodeReport) -> None:
    key = f"npuval-{_slug(node.name)}"
    with display_only("a node's artifacts"):
        create_markdown_artifact(markdown.node_summary(node), key, "Summary")
        if node.results:
            create_table_artifact(markdown.node_rows(node), f"{key}-results", "Every result")


def _slug(name: str) -> str:
    """Artifact keys take only lower-case letters, digits and dashes."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())
    return slug if slug == name else f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
