from dataclasses import replace

import pytest

from npuval.diagnosis import diagnose
from npuval_probe.check import Failure, Inconclusive, Skip
from npuval_probe.checks import health
from npuval_probe.hardware import tools
from npuval_probe.hardware.cards import Card
from npuval_probe.job import Job
from tests.vendor_tools import install_script, install_tool

CARD = Card(card=7, npu_id=3, chip_id=1, chip="Ascend910", health="OK", temperature_c=48)
ASKING_CHECKS = [health.status, health.ecc, health.network_link]


@pytest.fixture
def tool(monkeypatch, tmp_path):
    return lambda name, answers: install_tool(monkeypatch, tmp_path, name, answers)


def run(check, **changes):
    job = Job([replace(CARD, **changes)])
    check(job)
    return job


def metrics(job):
    return {metric["name"]: metric["value"] for metric in job.metrics}


def state(status, code="NA"):
    return {"info -t health -i 3 -c 1": f"\tHealth Status : {status}\n\tError Code : {code}\n"}


def counters(current=0, lifetime=0):
    other = "HBM Double Bit Error Count : 9\nChip ID : 0\n"
    ours = (
        f"HBM Double Bit Error Count : {current}\nHBM Single Bit Error Count : 4\n"
        f"HBM Double Bit Aggregate Total Err Cnt : {lifetime}\nChip ID : 1\n"
    )
    return {"info -t ecc -i 3": other + ours}


def link(status, ups):
    return {
        "-i 7 -link -g": f"link status: {status}\n",
        "-i 7 -link_stat -g": f"[devid 7]link up count   : {ups}\n",
    }


def test_a_warning_passes_and_keeps_its_code(tool):
    tool("npu-smi", state("Warning", "80CB8001"))
    assert run(health.status).details == {"health": "Warning", "error_codes": "80CB8001"}


@pytest.mark.parametrize("status", ["Alarm", "Critical"])
def test_an_alarm_fails_with_its_code(tool, status):
    tool("npu-smi", state(status, "80E01809"))
    with pytest.raises(Failure, match=f"card 7 reports health {status}") as failure:
        run(health.status)
    assert failure.value.suspects == [7]
    assert diagnose(str(failure.value)).cause == "hardware-memory"


@pytest.mark.parametrize("answers", [{}, state("OK"), {"info -t health -i 3 -c 1": "?"}])
def test_an_alarm_in_the_table_is_enough(tool, answers):
    tool("npu-smi", answers)
    with pytest.raises(Failure, match="Alarm"):
        run(health.status, health="Alarm")


def test_unknown_health_is_no_pass(tool):
    tool("npu-smi", state("UNKNOWN"))
    with pytest.raises(Inconclusive):
        run(health.status)


def test_old_and_corrected_errors_are_only_counted(tool):
    tool("npu-smi", counters(lifetime=2))
    assert metrics(run(health.ecc)) == {
        "hbm_single_bit_errors": 4,
        "hbm_double_bit_lifetime_errors": 2,
    }


def test_a_current_uncorrectable_error_fails(tool):
    tool("npu-smi", counters(current=1))
    with pytest.raises(Failure, match="card 7 has uncorrectable ECC errors: 1 in HBM") as failure:
        run(health.ecc)
    assert diagnose(str(failure.value)).cause == "hardware-memory"


def test_a_warm_card_passes():
    assert metrics(run(health.temperature, temperature_c=88)) == {"temperature": 88}


@pytest.mark.parametrize(("degrees", "end"), [(None, Skip), (110, Failure), (65535, Inconclusive)])
def test_other_temperatures(degrees, end):
    with pytest.raises(end):
        run(health.temperature, temperature_c=degrees)


def test_a_link_that_is_up_counts_its_flaps(tool):
    tool("hccn_tool", link("UP", 3))
    assert metrics(run(health.network_link)) == {"link_flaps": 2}


def test_a_link_that_went_down_fails(tool):
    tool("hccn_tool", link("DOWN", 1))
    with pytest.raises(Failure, match="card 7") as failure:
        run(health.network_link)
    assert diagnose(str(failure.value)).cause == "network"


def test_a_port_that_was_never_cabled_skips(tool):
    tool("hccn_tool", link("DOWN", 0))
    with pytest.raises(Skip, match="has not been up"):
        run(health.network_link)


@pytest.mark.parametrize("check", ASKING_CHECKS)
def test_a_missing_tool_skips(check, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(tools, "INSTALL_FOLDERS", ())
    with pytest.raises(Skip, match="not installed"):
        run(check)


@pytest.mark.parametrize("check", [health.ecc, health.network_link])
@pytest.mark.parametrize("script", ["echo Not supported", "echo Permission denied; exit 1"])
def test_a_refused_query_skips(check, script, monkeypatch, tmp_path):
    for name in ("npu-smi", "hccn_tool"):
        install_script(monkeypatch, tmp_path, name, script)
    with pytest.raises(Skip):
        run(check)


@pytest.mark.parametrize("check", ASKING_CHECKS)
@pytest.mark.parametrize("script", ["sleep 600", r"printf '\377: ?'", "exit 3"])
def test_a_broken_tool_is_not_the_cards_fault(check, script, monkeypatch, tmp_path):
    monkeypatch.setattr(tools, "TIMEOUT_SECONDS", 0.1)
    for name in ("npu-smi", "hccn_tool"):
        install_script(monkeypatch, tmp_path, name, script)
    with pytest.raises(Inconclusive):
        run(check)


@pytest.mark.parametrize("answers", [state("OK"), state("UNKNOWN")])
def test_errors_after_load_fail_whatever_the_health_and_are_not_counted_twice(tool, answers):
    tool("npu-smi", answers | counters(current=1))
    job = Job([CARD])
    with pytest.raises(Failure, match="uncorrectable ECC errors"):
        health.after_load(job)
    assert job.metrics == []


@pytest.mark.parametrize("answers", [counters(), {}])
def test_unknown_health_after_load_is_no_pass(tool, answers):
    tool("npu-smi", answers | state("UNKNOWN"))
    with pytest.raises(Inconclusive):
        run(health.after_load)
