"""The benchmarks that need neither data nor a model, on a few cases."""

from benchmarks import canaries


def test_the_conjecture_holds_in_the_first_cases(run_script):
    summary, *highest = run_script("conjecture.py", "--cases", 4).splitlines()
    ratios = [float(line.split()[0]) for line in highest]
    assert summary.startswith("0 counterexamples in 4 cases")
    assert len(ratios) == 3 and 1.005 >= ratios[0] >= ratios[1] >= ratios[2] > 0


def test_no_canary_audit_proves_more_than_the_runs_epsilon(run_script):
    header, _, *rows = (
        line.split(" | ") for line in run_script("canaries.py", "--canaries=100", "--audits=3").splitlines()
    )
    for row, (name, settings) in zip(rows, canaries.SETTINGS.items(), strict=True):
        assert row[0] == f"| {name}" and len(row) == len(header)
        assert 0 <= float(row[2]) < settings["epsilon"]
    assert float(rows[0][2]) > 0
