from trainer.run_paths import run_in


def begin_run(folder):
    (folder / "private").mkdir(parents=True)
    (folder / "private" / "run.json").write_text("{}")


def test_a_folder_stands_for_the_run_in_it_unless_it_is_a_run_itself(tmp_path):
    assert run_in(tmp_path) == tmp_path and run_in("distilbert/distilgpt2") == "distilbert/distilgpt2"
    begin_run(tmp_path / "run")
    assert run_in(tmp_path) == str(tmp_path / "run")
    begin_run(tmp_path)
    assert run_in(tmp_path) == tmp_path
