"""From a run's results to its findings."""

from npuval.reports import words
from npuval.run import Run
from tasks.base import log, step


@step("judge")
def judge(run: Run) -> None:
    log().info("%s", words.headline(run.judge()))
