"""The `npuval` command."""
