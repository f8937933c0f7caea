"""Finds the files that hold a folder's weights. If they are PyTorch's pickles, it says how to convert them."""

import shlex

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.files import is_local, read_json
from trainer.models.locate import ADAPTER_WEIGHTS, PICKLED_ADAPTER, PICKLED_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, Location

_CONVERTED_FOLDER = "converted-model"


def model_weight_files(location: Location) -> list[UPath]:
    """Returns the one safetensors file, or the shards that the index lists if the folder has only those."""
    folder = location.folder
    if is_file(folder / WEIGHTS):
        return [folder / WEIGHTS]
    if is_file(folder / WEIGHTS_INDEX):
        shard_names = set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())
        return [folder / name for name in sorted(shard_names)]
    for name in PICKLED_WEIGHTS:
        if location.offers(name):
            raise _pickle_error(location, name, _model_conversion(location))
    return [folder / WEIGHTS]


def adapter_weight_file(location: Location) -> UPath:
    """Returns the safetensors file of a PEFT adapter."""
    file = location.folder / ADAPTER_WEIGHTS
    if not is_file(file) and location.offers(PICKLED_ADAPTER):
        raise _pickle_error(location, PICKLED_ADAPTER, _adapter_conversion(location))
    return file


def _pickle_error(location: Location, name: str, program: str) -> TrainingError:
    copying = "" if is_local(location.folder) else f"Copy the folder to {_source_of(location)} on this machine. "
    command = f'python -c "{program}"' if not set(program) & set('"$`\\!') else f"python -c {shlex.quote(program)}"
    return TrainingError(
        f"{location.reference} has its weights only as PyTorch's pickle ({name}), and usertune reads safetensors. "
        f"{copying}Where PyTorch and transformers are installed, run the command below, and then give the folder "
        f"{_CONVERTED_FOLDER}.\n{command}"
    )


def _source_of(location: Location) -> str:
    """Returns the name under which PyTorch's tools find the files. They cannot read a bucket."""
    return location.reference if is_local(location.folder) else "./pickled-model"


def _model_conversion(location: Location) -> str:
    """Returns a program that saves the model again. It loads the class that saved it, so that a head is kept."""
    classes = read_json(location.folder / "config.json").get("architectures")
    is_named = isinstance(classes, list) and classes and str(classes[0]).isidentifier()
    loader = classes[0] if is_named else "AutoModel"  # type: ignore[index]
    return (
        f"import transformers as t; [part.from_pretrained({_source_of(location)!r})"
        f".save_pretrained({_CONVERTED_FOLDER!r}) for part in (t.{loader}, t.AutoTokenizer)]"
    )


def _adapter_conversion(location: Location) -> str:
    """Returns a program that copies the adapter's folder, and saves its tensors there again."""
    source, target = _source_of(location), _CONVERTED_FOLDER
    if location.hub_name:
        copying = f"import huggingface_hub as h; h.snapshot_download({source!r}, local_dir={target!r})"
    else:
        copying = f"import shutil; shutil.copytree({source!r}, {target!r})"
    return (
        f"{copying}; import torch, safetensors.torch as s; "
        f"tensors = torch.load('{target}/{PICKLED_ADAPTER}', 'cpu', weights_only=True); "
        f"s.save_file({{k: v.contiguous().clone() for k, v in tensors.items()}}, '{target}/{ADAPTER_WEIGHTS}')"
    )
