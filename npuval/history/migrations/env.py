"""Alembic runs this file, on the connection that `database.py` has opened and locked."""

from alembic import context

from npuval.history.packing import VERSION_TABLE

if hasattr(context, "config"):
    context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
    context.run_migrations()
