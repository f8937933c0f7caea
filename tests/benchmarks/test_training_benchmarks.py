"""Rehearses the trainer's benchmarks on tiny models."""

import pkgutil

import pytest

from benchmarks.training import cold_start, growth, machine, peers, reading, speed, workloads
from benchmarks.training.our_step import OurStep
from benchmarks.training.racing import Result
from benchmarks.training.workloads import WORKLOADS
from tests import tiny


def tiny_workload(case, model):
    return WORKLOADS[case]._replace(model=str(model), length=tiny.LENGTH, units=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("case", "family"), [("lora-els", "gpt2"), ("full-els", "gpt2"), ("chats", "llama")])
def test_both_peers_report_our_loss_on_the_same_batch(tmp_path, data, case, family):
    config = workloads.private_config(tiny_workload(case, tiny.write_base(tmp_path, family)), str(data))
    units = workloads.batch_for(config)[:2]
    steps = [OurStep(config.with_execution(mesh=config.execution.mesh.model_copy(update={"data": 1})))]
    steps += [pkgutil.resolve_name(peer)(config, 2) for peer in peers.STEPS.values()]
    ours, *theirs = (step(units) for step in steps)
    assert theirs == pytest.approx([ours, ours], rel=1e-4)


def test_a_ratio_is_the_median_of_the_rounds_against_the_fastest_peer():
    seconds = {speed.OURS: [1, 2, 4], speed.PLAIN: [1, 1, 1], "JAX Privacy": [2, 5, 9], "Opacus": [3, 3, 4]}
    results = {name: Result(rounds, 2.0, 0.0) for name, rounds in seconds.items()}
    over_fastest, over_plain = speed.verdicts("full-els", "Full", results)
    assert (over_fastest.what, over_fastest.repeats) == ("Full: speed over Opacus", [3, 1.5, 1])
    assert (over_fastest.measured, over_fastest.met, over_plain.measured) == (1.5, False, 0.5)
    assert speed.verdicts("lora-uls", "LoRA", results)[0].met


@pytest.mark.parametrize(
    ("other_size_seconds", "other_peer_seconds", "second"),
    [(10.2, 10.9, ["Opacus, microbatch 8"]), (10.2, 11.5, ["JAX Privacy, microbatch 8"]), (12, 11.5, [])],
)
def test_the_race_takes_the_quickest_peer_and_a_close_second(other_size_seconds, other_peer_seconds, second):
    timed = [(other_peer_seconds, "Opacus", 8), (other_size_seconds, "JAX Privacy", 8), (10, "JAX Privacy", 4)]
    finalists = peers.finalists([peers.Entrant(*one, keeps_memory=True) for one in timed])
    assert [entrant.name for entrant in finalists] == ["JAX Privacy, microbatch 4", *second]


def test_the_needed_arithmetic_has_the_output_layer_only_at_answers(tmp_path, data):
    config = workloads.private_config(tiny_workload("chats", tiny.write_base(tmp_path, "llama")), str(data))
    ((chat,),) = units = workloads.batch_for(config)[:1]
    in_blocks, in_output_layer = 2 * (2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24), 32 * 16
    expected = 4 * (in_blocks * chat.input_count + in_output_layer * chat.target_mask.sum())
    assert workloads.needed_operations(config, units) == expected
    assert 0 < chat.target_mask.sum() < chat.input_count / 4
    assert machine.peak_operations_per_second(size=64) > 0


def test_cohorts_are_read_from_a_generated_dataset(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "COHORT", 10)
    reading.generate(str(tmp_path / "data"), 78)
    reading.read_cohorts(str(tmp_path / "data"))
    assert "78 users and 1,560 examples" in capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_race_gives_every_ratio(base, data, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    found = speed.run_case("lora-uls", tiny_workload("lora-uls", base), str(data), 2)
    assert peers.UNTUNED in found[-2].what and speed.PLAIN in found[-1].what
    assert all(len(verdict.repeats) == 2 for verdict in found)


@pytest.mark.slow
def test_whole_runs_are_timed_from_a_cold_start(base, data, capsys):
    verdict = cold_start.race_short_run(str(data), str(base), 2, 16, tiny.LENGTH, repeats=1)
    assert len(verdict.repeats) == 1 and "2 steps: usertune" in capsys.readouterr().out
    assert cold_start.time_deep_model(str(data), str(base), tiny.LENGTH).target == 120
    with pytest.raises(RuntimeError, match="failed"):
        cold_start.time_deep_model("no/such/data", str(base), tiny.LENGTH)


@pytest.mark.slow
def test_a_whole_runs_compilations_are_counted(base, data):
    assert growth.train(str(data), str(base), 8, 2).compilations > 3
