"""The released version's runs, plan, sweep, audit and scaling grid still verify, resume and report as they did."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from selectolax.lexbor import LexborHTMLParser

import usertune
from tests.released.stored import V1, contents, read_json

# What the released version reached on the validation split, with the seed 7.
ULS_LOSS = 3.5130828
ELS_LOSS = 3.6564931
EPSILON_OF_THE_FINISHED_RUN = 1.9999038263671716


def same_loss(loss):
    """Allows four float32 steps. Between AVX-512 and SSE4.2, and XLA's optimization levels, losses moved by 4e-8."""
    return pytest.approx(loss, abs=1e-6)


def same_epsilon(epsilon):
    return pytest.approx(epsilon, rel=1e-6)


def text_of_report(result):
    with open(result["report"], encoding="utf-8") as page:
        return " ".join(LexborHTMLParser(page.read()).body.text(separator=" ").split())


def test_a_release_verifies_with_its_epsilon(repeat):
    now, then = repeat("verify runs/finished")
    assert now["guarantee"] and (now["unit"], now["level"], now["delta"]) == ("person", "user", then["delta"])
    assert now["epsilon"] == same_epsilon(EPSILON_OF_THE_FINISHED_RUN)


def test_a_release_evaluates_as_before(repeat):
    now, then = repeat("evaluate runs/finished")
    assert now["loss"] == same_loss(then["loss"]) and now["base_loss"] == same_loss(then["base_loss"])


def test_a_release_generates_as_before(repeat):
    now, then = repeat("generate runs/finished --prompt 'w1 w2' --max-new-tokens 5")
    assert now["texts"] == then["texts"]


def test_a_published_classifier_with_adapters_verifies_and_labels_as_before(repeat):
    now, then = repeat("verify classifier-release")
    assert now["guarantee"] and now["level"] == "example" and now["epsilon"] == same_epsilon(then["epsilon"])
    now, then = repeat("generate classifier-release --prompt 'w1 w2'")
    assert now["texts"] == then["texts"]


def test_a_finished_run_is_not_trained_again(repeat):
    before = contents("runs/finished")
    now, then = repeat("train configs/finished.yaml --out runs/finished")
    assert now["noise_multiplier"] == then["noise_multiplier"] and contents("runs/finished") == before


def test_a_run_that_starts_from_a_release_inherits_its_cost(repeat):
    now, then = repeat("train configs/finished.yaml model.name=./runs/finished --out child")
    assert now["guarantee"] and now["noise_multiplier"] == then["noise_multiplier"]
    verified = usertune.verify("child")
    assert verified["charges"] == 2 and verified["epsilon"] == same_epsilon(2 * EPSILON_OF_THE_FINISHED_RUN)


def test_a_stopped_run_says_what_it_has_spent(repeat):
    now, then = repeat("spent runs/seeded-uls")
    assert (now["steps_done"], now["steps"]) == (2, 4) and now["epsilon"] == same_epsilon(then["epsilon"])


@pytest.fixture
def resume(files, repeat):
    """Finishes a stopped run, and checks that it goes on from its checkpoint to the loss that it would have had."""

    def resume(name, flags=""):
        # It holds timings, so a run that started again would change it.
        first_steps = files / "runs" / name / "private/metrics/000000001.jsonl"
        before = first_steps.read_bytes()
        trained, _ = repeat(f"train configs/{name}.yaml --out runs/{name} {flags}".strip())
        assert first_steps.read_bytes() == before
        now, then = repeat(f"evaluate runs/{name}")
        assert now["loss"] == same_loss(then["loss"])
        return trained | now

    return resume


def test_a_seeded_run_resumes_with_adams_state_to_the_same_weights(resume):
    assert resume("seeded-uls")["loss"] == same_loss(ULS_LOSS)
    now, then = load_file("runs/seeded-uls/release/model.safetensors"), load_file(V1 / "seeded-uls.safetensors")
    assert now.keys() == then.keys()
    for name in then:
        np.testing.assert_allclose(now[name], then[name], rtol=0, atol=1e-6, err_msg=name)


def test_a_private_run_resumes_with_its_key_and_its_adapted_clip_norm(files, resume):
    with pytest.raises(ValueError, match="--only-copy"):
        usertune.train("configs/secret-key.yaml", out="runs/secret-key")
    assert resume("secret-key", "--only-copy")["guarantee"]
    assert not (files / "runs/secret-key/private/key").exists()


def test_pretraining_resumes_with_adafactors_state_at_its_place_in_the_corpus(resume):
    resume("pretraining")


def test_a_new_uls_run_reaches_the_same_loss(files):
    usertune.train("configs/seeded-uls.yaml", out="fresh-uls")
    assert usertune.evaluate("fresh-uls")["loss"] == same_loss(ULS_LOSS)


def test_a_new_els_run_with_lora_reaches_the_same_loss(repeat):
    now, then = repeat("train configs/seeded-els.yaml --out fresh-els")
    assert now["epsilon"] == same_epsilon(then["epsilon"])
    now, _ = repeat("evaluate fresh-els")
    assert now["loss"] == same_loss(ELS_LOSS)


def test_another_seed_misses_that_loss(files):
    """LoRA's few weights move the loss least, so this is the harder case for the tolerance."""
    usertune.train("configs/seeded-els.yaml", "privacy.seed=8", out="other-seed")
    assert usertune.evaluate("other-seed")["loss"] != same_loss(ELS_LOSS)


def test_a_plan_trains_and_its_survey_is_charged(repeat):
    now, then = repeat("train plan.yaml --out planned")
    assert now["guarantee"] and now["noise_multiplier"] == then["noise_multiplier"]
    verified = usertune.verify("planned")
    assert verified["charges"] == 2 and verified["epsilon"] == same_epsilon(then["epsilon"])


def test_planning_again_reuses_the_survey_and_spends_nothing_more(repeat):
    (charge,) = read_json("plan.yaml.survey.json")["spent"]["charges"]
    now, then = repeat("plan datasets/users --epsilon 8 --steps 4 --budget 8 --share 0.5 --config configs/to-plan.yaml")
    assert now["planning_epsilon"] == charge["epsilon"]
    assert {fact: now["facts"][fact] for fact in then["facts"]} == then["facts"]
    assert [one["id"] for one in read_json("plan.yaml.survey.json")["spent"]["charges"]] == [charge["id"]]


def test_a_sweep_resumes_without_training_or_charging_again(repeat):
    before = contents("sweep/runs")
    now, then = repeat("sweep configs/sweep.yaml --out sweep")
    assert contents("sweep/runs") == before and not now["failed"]
    assert now["spent"]["guarantee"] and now["spent"]["epsilon"] == same_epsilon(then["spent"]["epsilon"])
    assert [one["test_loss"] for one in now["chosen"]] == [one["test_loss"] for one in then["chosen"]]


def test_a_sweep_reports_its_losses(repeat):
    entries = read_json("sweep/private/sweep.json")["entries"].values()
    now, _ = repeat("report sweep")
    page = text_of_report(now)
    assert now["models"] == 2 and all(f"{entry['test_loss']:.3f}" in page for entry in entries)


def test_a_report_shows_the_stored_audits_and_scores(repeat):
    inference, canaries, extraction = (
        read_json(f"runs/finished/private/audit-{attack}.json")["result"]
        for attack in ("inference", "canaries", "extraction")
    )
    (secret,) = extraction["secrets"]
    figures = [
        f"{inference['auroc']:.3f}",
        f"{canaries['right']} of {canaries['guesses']}",
        f"{secret['prompt']} {secret['secret']} {secret['completion']}",
        f"{read_json('runs/finished/private/evaluation-validation.json')['loss']:.3f}",
        f"{read_json('runs/finished/private/personalization-validation.json')['loss_after']:.3f}",
    ]
    now, _ = repeat("report runs/finished")
    page = text_of_report(now)
    assert [figure for figure in figures if figure not in page] == []


def test_scaling_curves_give_the_same_answer(repeat):
    now, then = repeat("scaling query scaling --compute 3e8 --epsilon 4 --users 200")
    for field in ("parameters", "batch_size", "steps", "noise_multiplier", "loss"):
        assert now[field] == pytest.approx(then[field])
