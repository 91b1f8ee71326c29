"""Alerts: one digest for a run that changed something, and silence otherwise."""

from npuval.slack.credentials import Credentials
from npuval.slack.notifying import alert, notify, send_test, send_waiting

__all__ = ["Credentials", "alert", "notify", "send_test", "send_waiting"]
