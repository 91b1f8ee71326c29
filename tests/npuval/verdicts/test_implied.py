import pytest

from tests.nights import Nights, brief, node, result

COPY, HEALTH = "bandwidth.host_to_device", "health.status"


def states(failure, *later, **fields):
    night = Nights()
    night(node("n1", [failure]))
    return [f.state for f in night(node("n1", later, **fields), partial=True)]


@pytest.mark.parametrize(
    ("failed", "cards", "proof", "no_proof"),
    [
        ("stack.loads", [], result(COPY, [0]), result(HEALTH, [0])),
        ("stack.card_opens", [1], result(COPY, [1]), result(COPY, [0])),
        ("stack.card_opens", [1], result("ipc.event", [0, 1]), result(HEALTH, [1])),
        ("stack.features", [1], result(COPY, [1]), result(COPY, [1], "skipped")),
        ("suite.a.import", [0, 1], result("suite.a.T.test", [0, 1]), result("suite.ab.T.test")),
        ("suite.a.import.exit", [], result("suite.a.T.test"), result("suite.a.import")),
        ("site.own.exit", [1], result("site.own", [1]), result("site.own", [0])),
        ("site.own.exit", [], result("site.own"), result("site.own", [], "skipped")),
    ],
)
def test_what_leaves_no_pass_of_its_own_recovers_on_proof_alone(failed, cards, proof, no_proof):
    failure = result(failed, cards, "errored")
    assert states(failure, proof) == ["recovered"]
    assert states(failure, no_proof) == ["ongoing"]
    assert states(failure, failure, proof) == ["ongoing"]


def test_a_busy_node_proves_nothing():
    failure = result("stack.card_opens", [1], "errored")
    assert states(failure, result("site.passive", [1]), status="busy") == ["ongoing"]


def test_a_card_that_vanished_mid_run_and_is_back_recovers_though_nothing_is_expected():
    night = Nights()
    usual = node("n1", [result("stack.as_expected", [], "skipped"), result(COPY, [1])])
    night(usual)
    night(node("n1", [result("stack.as_expected", [], "failed", suspects=[1])]))
    assert brief(night(usual)) == [("recovered", "failure", ["n1"], [1])]


def test_an_upgrade_that_breaks_an_import_is_named_though_the_import_never_showed():
    night = Nights()
    night(*(node(name, [result("suite.a.T.test", [0, 1, 2])], 3) for name in "ab"))
    broken = [result("suite.a.import", [0, 1, 2], "errored")]
    night(node("a", broken, 3, {"cann": "9"}))
    assert "inconclusive" not in night.report.findings[0].summary
    (finding,) = night(node("b", broken, 3, {"cann": "9"}))
    assert (finding.nodes, finding.changed) == (["a", "b"], {"cann": ("8.5.0", "9")})
