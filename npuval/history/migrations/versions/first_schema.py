"""The first schema."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, ForeignKey, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("run_id", Text, primary_key=True),
        Column("started_at", DateTime, nullable=False, index=True),
        Column("judged", Boolean, nullable=False),
        Column("complete", Boolean, nullable=False),
        Column("to_announce", Boolean, nullable=False),
        Column("report", LargeBinary, nullable=False),
    )
    op.create_table(
        "node_runs",
        Column("run_id", Text, ForeignKey("runs.run_id"), primary_key=True),
        Column("node", Text, primary_key=True),
        Column("simulated", Boolean, primary_key=True),
        Column("started_at", DateTime, nullable=False),
        Column("position", Integer, nullable=False),
        Column("status", Text, nullable=False),
        Column("report", LargeBinary, nullable=False),
        Column("measurements", LargeBinary),
    )
    op.create_index("ix_node_runs_node", "node_runs", ["node", "simulated", "started_at"])
    op.create_table(
        "nodes",
        Column("node", Text, primary_key=True),
        Column("simulated", Boolean, primary_key=True),
        Column("status", Text, nullable=False),
        Column("seen_at", DateTime, nullable=False),
        Column("validated_at", DateTime),
        Column("had_npus", Boolean, nullable=False),
        Column("memory", LargeBinary, nullable=False),
    )
    op.create_table(
        "findings",
        Column("id", Text, primary_key=True),
        Column("first_seen", DateTime, primary_key=True),
        Column("open", Boolean, nullable=False, index=True),
        Column("finding", LargeBinary, nullable=False),
        Column("tracking", LargeBinary),
    )
    op.create_table(
        "acceptances",
        Column("id", Integer, primary_key=True),
        Column("after", DateTime, nullable=False),
        Column("signs", LargeBinary, nullable=False),
    )
    op.create_table(
        "mutes",
        Column("id", Integer, primary_key=True),
        Column("until", DateTime, nullable=False),
        Column("mute", LargeBinary, nullable=False),
    )
    op.create_table(
        "outbox",
        Column("id", Integer, primary_key=True),
        Column("key", Text, nullable=False, unique=True),
        Column("kind", Text, nullable=False),
        Column("payload", Text, nullable=False),
        Column("created_at", DateTime, nullable=False),
        Column("claimed_until", DateTime),
        Column("done", Boolean, nullable=False, index=True),
    )
    op.create_table(
        "notes",
        Column("key", Text, primary_key=True),
        Column("value", Text, nullable=False),
    )
