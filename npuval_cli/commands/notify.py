"""`npuval notify`"""

import socket
from typing import Annotated

import typer

from npuval.errors import UsageError
from npuval_cli.options import ConfigFile
from npuval_cli.output import say, warn


def notify(
    test: Annotated[bool, typer.Option("--test", help="Send a test message instead.")] = False,
    config: ConfigFile = None,
) -> None:
    """Send the Slack messages that are waiting, or prove the set-up.

    Exits 1 if Slack did not take everything.

    \b
    Examples:
      NPUVAL_SLACK_WEBHOOK_URL=https://hooks.slack.com/services/... npuval notify --test
      npuval notify                after an outage, without waiting for the next run
    """
    from npuval.config import load_config
    from npuval.history import History
    from npuval.slack import Credentials, send_test, send_waiting

    settings = load_config(config)
    credentials = Credentials.from_env(settings.slack)
    if settings.slack.block:
        from tasks.notify import slack_credentials

        credentials = slack_credentials(settings.slack)
    if credentials is None:
        raise UsageError(
            "Slack is not set up: set NPUVAL_SLACK_WEBHOOK_URL, or NPUVAL_SLACK_TOKEN and "
            "[slack] channel, or name a Prefect Secret in [slack] block"
        )
    where = f"to {settings.slack.channel}" if credentials.token else "through the webhook"
    if test:
        problems = send_test(socket.gethostname(), settings.slack, credentials)
        done = f"Sent a test message {where}."
    else:
        with History(settings.history_url, settings.verdicts) as history:
            waiting = len(history.outbox.pending())
            problems = send_waiting(history, settings.slack, credentials)
            sent = waiting - len(history.outbox.pending())
        done = f"Sent {sent} of {waiting} waiting {where}." if waiting else "Nothing is waiting."
    for problem in problems:
        warn(f"npuval: {problem}")
    if problems:
        raise typer.Exit(1)
    say(done)
