"""From a run's results to its findings."""

from prefect import get_run_logger

from npuval.reports import words
from npuval.run import Run
from tasks.base import step


@step("judge")
def judge(run: Run) -> None:
    get_run_logger().info("%s", words.headline(run.judge()))
