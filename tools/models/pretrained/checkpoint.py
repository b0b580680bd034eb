"""Finds a transformers checkpoint and loads it. None of its code runs, and none of its pickles is opened."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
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
        with _blaming(f"{self}: loading its weights"):
            terms = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
            model, info = kind.from_pretrained(
                self.folder, config=config, dtype=dtype, output_loading_info=True, **terms
            )
            return model.to(device), len(info["missing_keys"])

    def fetch_weights(self) -> bool:
        """False for a folder that has none at all."""
        if self._has(WEIGHTS):
            shards = []
        elif self._has(INDEX):
            with blame(f"{self}: reading its {INDEX}"):
                shards = sorted(set(map(str, _read_json(self.folder / INDEX)["weight_map"].values())))
        else:
            others = (path.name for pattern in OTHER_WEIGHTS for path in self.folder.glob(pattern))
            if other := next(filter(self._has, PICKLES), None) or next(others, None):
                raise TaskError(
                    f"{self} has {other} and no {WEIGHTS}. hotloop loads only that, and no pickle. {BY_HAND}"
                )
            if self.on_hub:
                raise TaskError(f"{self} has no {WEIGHTS}. For random weights, name a folder with only its {CONFIG}")
            return False
        for shard in shards:
            if not shard.endswith(".safetensors") or Path(shard).name != shard:
                raise TaskError(f"{self}: its {INDEX} names {shard}, which is not a safetensors file beside it")
            if not self._has(shard):
                raise TaskError(f"{self} lacks {shard}, which its {INDEX} names")
        self._has("generation_config.json")
        return True

    def _has(self, file: str) -> bool:
        """Downloads it, unless it is a pickle."""
        if not self.on_hub:
            return (self.folder / file).is_file()
        from huggingface_hub import errors, file_exists, hf_hub_download

        with _hub_errors(self.name):
            try:
                if file in PICKLES:
                    return bool(file_exists(self.name, file))
                return bool(hf_hub_download(self.name, file, revision=self.folder.name))
            except (errors.EntryNotFoundError, errors.OfflineModeIsEnabled) as error:
                if file == WEIGHTS and isinstance(error, errors.LocalEntryNotFoundError) and not self._has(INDEX):
                    raise
                return False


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
        from huggingface_hub import hf_hub_download

        with _hub_errors(name):
            path = Path(hf_hub_download(name, CONFIG)).parent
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
    return Checkpoint(name, path, on_hub, fields)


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
    except Exception as error:  # each version of the client raises those of another HTTP library
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            raise TaskError(f"{name} has no {CONFIG} on the hub, so it is not a transformers model") from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TaskError(f"there is no folder {name}, and it cannot be fetched from the hub: {cause}") from None
