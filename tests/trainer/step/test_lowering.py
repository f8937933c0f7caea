"""The real private step lowers for TPUs and GPUs, with the tactics and the shapes that they get."""

import math
import re
from pathlib import Path

import pytest

from tests import tiny
from tests.trainer.step.lowering import lower, lowering_process
from trainer.config_file import load_config
from trainer.models.families import FAMILIES
from trainer.models.starting import architecture_of

PAPER = Path(__file__).parents[3] / "configs/paper"
# No other axis of a tiny model is this long, or one shorter.
LAYERS = 7
KERNELS = {"v5e": ["tpu_custom_call"], "H100": ["__cudnn$fmha", "SoftmaxBackward"]}
# The tests of fused attention and of sharding lower these families.
LOWERED_BELOW = {"gpt2", "gemma3_text", "modernbert", "llama"}
ELS = "privacy={method: els, noise_multiplier: 1, batch_size: 64, group_size: 2}"
ULS = "privacy={method: uls, noise_multiplier: 1, cohort_size: 64, group_size: 2}"


@pytest.fixture(scope="module", params=["v5e", "H100"])
def card(request):
    return request.param


@pytest.fixture(scope="module")
def lowered(card):
    """Returns a function that lowers a tiny model's step for four devices."""
    with lowering_process(card, 4) as process:

        def lower_family(family, *overrides, whole=False):
            layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": LAYERS}
            settings = {
                "data": "unused",
                "model": {"name": "unused", "sequence_length": tiny.LENGTH},
                "training": {"steps": 1},
                "execution": {"dtype": "bfloat16"},
            }
            architecture = tiny.architecture_of(family).model_copy(update=layers)
            return process.submit(lower, architecture, load_config(settings, overrides), whole).result()

        yield lower_family


def collectives(program):
    return re.findall(r"stablehlo\.(all_reduce|all_gather|reduce_scatter|all_to_all|collective_permute)", program)


def loops_over_layers(program, layers):
    """Counts the loops that carry a stack of the layers' bfloat16 matrices. ModernBERT's first layer runs apart."""
    stack = re.compile(rf"tensor<({layers}|{layers - 1})x\d+x\d+xbf16>")
    return sum(1 for line in program.splitlines() if "stablehlo.while" in line and stack.search(line))


def assert_sums_meet_once(step):
    assert all(collectives(program) == [] for program in step.microbatches)
    assert collectives(step.finish) == ["all_reduce"] * step.sums


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.slow) if name in LOWERED_BELOW else name for name in FAMILIES]
)
def test_each_family_loops_over_its_layers_and_its_sums_meet_once(lowered, card, family):
    # Each family gets one method on one card, and the other on the other.
    method = [ELS, ULS][(list(FAMILIES).index(family) + (card == "H100")) % 2]
    step = lowered(family, method)
    (program,) = step.microbatches
    assert loops_over_layers(program, LAYERS) == 2  # forward and backward
    assert not any(kernel in program for kernel in KERNELS[card])
    assert_sums_meet_once(step)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("gpt2", [ELS]), ("gemma3_text", [ULS, "tuning.method=lora"]), ("modernbert", [ULS])],
    ids=["one-example", "windows-and-shared-heads", "bidirectional"],
)
def test_fused_attention_calls_the_cards_own_kernel(lowered, card, family, overrides):
    step = lowered(family, "execution.attention=fused", *overrides)
    (program,) = step.microbatches
    assert_sums_meet_once(step)
    assert all(kernel in program for kernel in KERNELS[card])
    # A mask costs cuDNN a gradient as large as the scores, and only an encoder needs one.
    assert ("fmhaScaleBias" in program) == (card == "H100" and family == "modernbert")
    assert loops_over_layers(program, LAYERS) == 2


def test_a_sharded_step_lowers_with_its_noise_and_its_update(lowered):
    step = lowered("llama", ELS, "execution.mesh.fsdp=2", "execution.remat=true", whole=True)
    assert all(set(collectives(program)) == {"all_gather", "reduce_scatter"} for program in step.microbatches)
    assert collectives(step.finish) == ["all_reduce"] * step.sums
    assert all(loops_over_layers(program, LAYERS) == 2 for program in step.microbatches)
    assert len(step.programs) == len(step.microbatches) + 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pretrain", *(path.stem for path in sorted(PAPER.glob("*-?ls-*.yaml")))])
def test_the_papers_configs_lower_for_their_slices(name):
    path = PAPER / f"{name}.yaml"
    chips = re.search(r"for v3:(\d+)x(\d+)", path.read_text()).groups() if name != "pretrain" else (4, 4)
    device_count, config = 2 * math.prod(map(int, chips)), load_config(path)  # A v3 chip is two devices.
    with lowering_process("v3", device_count) as process:
        step = process.submit(lower, architecture_of(config), config, whole=True).result()
    assert all(f"mhlo.num_partitions = {device_count} " in program for program in step.programs)
    assert all(loops_over_layers(program, 24) == 2 for program in step.microbatches)
    assert_sums_meet_once(step)
