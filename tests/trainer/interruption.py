import pytest

import usertune
from trainer.runs import checkpoints


class Crash(Exception):
    pass


def interrupt(config, *overrides, out, after=2):
    """Leaves a run as a crash just after a checkpoint does."""
    save = checkpoints.save

    def save_and_crash(*arguments):
        save(*arguments)
        raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpoints, "save", save_and_crash)
        usertune.train(config, *overrides, f"execution.checkpoint_steps={after}", out=out)
    return out
