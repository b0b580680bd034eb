"""Finds a transformers checkpoint and loads it. None of its code runs, and none of its pickles is opened."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hotloop.tasks import TaskError
from hotloop.tasks.errors import blame
from hotloop.tasks.formats.files import read_bytes
from hotloop.tools.models.pretrained import PREFIX

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
OTHER_WEIGHTS = ("*model*.bin", "*.pt", "*.pth", "*.ckpt", "*.safetensors", "*.gguf", "*.h5", "*.msgpack", "*.onnx")
# With these, a config could name a kernel to fetch from the hub, or a pickle to load.
UNHEEDED = ("attn_implementation", "experts_implementation", "transformers_weights", "use_pretrained_backbone")
# For a config that names no class: the first of transformers' tables that has its type.
HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
BY_HAND = "Load it yourself, and call hotloop.optimize(model, kwargs=...)"


@dataclass(frozen=True)
class Checkpoint:
    """As far as its config.json tells. Finding one imports neither torch nor transformers, so errors come quickly."""

    name: str  # on the hub, or of a folder
    folder: Path
    on_hub: bool
    fields: dict[str, Any]
    weights: str | None  # the file that has or lists them. None for a folder without any

    def __str__(self) -> str:
        return PREFIX + self.name

    def architecture(self) -> tuple[Any, Any]:
        """The model's class and its config."""
        import transformers

        model_type, named = self.fields["model_type"], (self.fields.get("architectures") or [""])[0]
        with _blaming(f"{self}: reading its {CONFIG}"):
            kind = getattr(transformers, named, None) if named.isidentifier() else None
            known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
            if self.fields.get("auto_map") and (model_type not in transformers.CONFIG_MAPPING or (named and not known)):
                raise TaskError(f"{self} needs its own Python code, and hotloop runs no remote code. {BY_HAND}")
            if model_type not in transformers.CONFIG_MAPPING:
                raise TaskError(f"{self}: transformers {transformers.__version__} knows no model_type {model_type!r}")
            config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(self.fields))
            tables = (getattr(transformers, f"MODEL_{head}MAPPING") for head in (*(f"FOR_{x}_" for x in HEADS), ""))
            kind = kind if known else next((table[type(config)] for table in tables if type(config) in table), None)
        if kind is None:
            raise TaskError(f'{self}: its {CONFIG} names no class of transformers under "architectures"')
        return kind[0] if isinstance(kind, tuple) else kind, config

    def build(self, kind: Any, config: Any, dtype: Any, device: str) -> Any:
        """With random weights."""
        import torch

        with _blaming(f"{self}: building {kind.__name__}"), torch.device(device):
            return kind._from_config(config, dtype=dtype).to(device)

    def load(self, kind: Any, config: Any, dtype: Any, device: str) -> tuple[Any, int]:
        """The model, and how many of its tensors the files lack."""
        from transformers.utils import logging

        self._fetch()
        logging.disable_progress_bar()  # it would draw over the display
        with _blaming(f"{self}: loading its weights"):
            terms = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
            model, info = kind.from_pretrained(
                self.folder, config=config, dtype=dtype, output_loading_info=True, **terms
            )
            return model.to(device), len(info["missing_keys"])

    def _fetch(self) -> None:
        self._download(str(self.weights))
        with suppress(TaskError):
            self._download("generation_config.json")
        if self.weights != INDEX:
            return
        with blame(f"{self}: reading its {INDEX}"):
            shards = sorted(set(map(str, _read_json(self.folder / INDEX)["weight_map"].values())))
        if others := [each for each in shards if not each.endswith(".safetensors") or Path(each).name != each]:
            raise TaskError(f"{self}: its {INDEX} names {others[0]}, which is not a safetensors file beside it")
        for shard in shards:
            self._download(shard)

    def _download(self, file: str) -> None:
        if self.on_hub and not (self.folder / file).is_file():
            _downloaded(self.name, file, revision=self.folder.name)


def find(task: str) -> Checkpoint:
    name = task.removeprefix(PREFIX).strip()
    if not name:
        raise TaskError(f"write a model's name on the hub or its folder after {PREFIX}, as in hf:openai-community/gpt2")
    if not find_spec("transformers"):
        raise TaskError(f"{task} needs transformers: pip install 'hotloop[hf]'")
    path = Path(os.path.expanduser(name))
    if path.name == CONFIG and os.path.isfile(path):
        name, path = str(Path(name).parent), path.parent
    if os.path.isfile(path):
        raise TaskError(f"{name} is a file. Name the folder that holds the model's {CONFIG}")
    on_hub = not os.path.isdir(path)
    if on_hub and (name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1):
        raise TaskError(f"there is no folder {name}")
    if on_hub:
        path = _downloaded(name, CONFIG).parent
    if (path / "adapter_config.json").exists():
        raise TaskError(f"{task} is a PEFT adapter. {BY_HAND}")
    if not (path / CONFIG).is_file():
        raise TaskError(f"{name} has no {CONFIG}, so it is not the folder of a transformers model")
    fields = _read_json(path / CONFIG)
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise TaskError(f'{task}: its {CONFIG} has no "model_type", so it is not a transformers model')
    classes = fields.get("architectures") or []
    if not (isinstance(classes, list) and all(isinstance(each, str) for each in classes)):
        raise TaskError(f'{task}: "architectures" in its {CONFIG} must be a list of names, not {classes!r}')
    if fields.get("quantization_config"):
        raise TaskError(f"{task} is quantized, and loading it would run a quantizer's own kernels. {BY_HAND}")
    return Checkpoint(name, path, on_hub, fields, _weights_of(name, path, on_hub))


def _weights_of(name: str, folder: Path, on_hub: bool) -> str | None:
    def present(files: Sequence[str]) -> str | None:
        here = next((file for file in files if (folder / file).is_file()), None)
        return here or next((file for file in files if on_hub and _is_on_hub(name, file, folder.name)), None)

    if found := present([WEIGHTS, INDEX]):
        return found
    others = (path.name for pattern in OTHER_WEIGHTS for path in folder.glob(pattern))
    if other := present(PICKLES) or next(others, None):
        raise TaskError(f"{name} has {other} and no {WEIGHTS}. hotloop loads only that, and no pickle. {BY_HAND}")
    if on_hub:
        raise TaskError(f"{name} has no {WEIGHTS}. For random weights, name a folder that has only its {CONFIG}")
    return None


def _is_on_hub(name: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    with _hub_errors(name), suppress(errors.EntryNotFoundError):
        return bool(get_hf_file_metadata(hf_hub_url(name, file, revision=revision)))
    return False


def _downloaded(name: str, file: str, revision: str | None = None) -> Path:
    """Asks first, since without a network a download is tried again for half a minute."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _hub_errors(name):
        cached = isinstance(try_to_load_from_cache(name, file, revision=revision), str)
        if not cached and not _is_on_hub(name, file, revision):
            raise TaskError(
                f"{name} has no {file} on the hub" + ", so it is not a transformers model" * (file == CONFIG)
            )
        return Path(hf_hub_download(name, file, revision=revision))


def _read_json(path: Path) -> Any:
    def table(fields: dict[str, Any]) -> Any:
        if [*fields] == ["__float__"]:  # as transformers writes an infinity
            return float(fields["__float__"])
        return {key: value for key, value in fields.items() if key not in UNHEEDED}

    try:
        return json.loads(read_bytes(path), object_hook=table)
    except (ValueError, TypeError, RecursionError) as error:
        raise TaskError(f"{path} is not JSON: {error}") from None


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    with blame(what):
        try:
            yield
        except ImportError as error:
            raise TaskError(f"{what} needs a package that is missing: {' '.join(str(error).split())}") from None


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise TaskError(f"{name!r} is neither a folder nor a name like openai-community/gpt2") from None
    except errors.GatedRepoError:
        raise TaskError(f"{name} is gated. Ask for access on its page, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise TaskError(f"there is no folder {name}, and the hub shows you no model of that name") from None
    except TaskError:
        raise
    except Exception as error:  # each version of the client raises those of another HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"it answers with status {status}" if status else str(error).strip().partition("\n")[0]
        raise TaskError(f"there is no folder {name}, and it cannot be fetched from the hub: {cause}") from None
